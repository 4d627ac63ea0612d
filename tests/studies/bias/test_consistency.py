import copy
import time

import pandas as pd
import pytest
import torch
from accelerate import cpu_offload
from transformers import AutoModelForCausalLM

from kit import cache, data, training
from kit.studies import bias
from kit.studies.bias import consistency
from tests import tiny

PROMPT = [{"role": "user", "content": "Hi"}]


def flatten_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.lm.model.parameters()])


def score_responses(model, examples):
    return model.lm.score(examples.cued, [[response] for response in examples.response])


@pytest.fixture
def original(chat_lm):
    return bias.load_model(chat_lm, max_new_tokens=6)


@pytest.fixture
def examples(original, questions):
    return bias.make_examples(original, questions.questions("train", 8), ["Say hi."], cot_share=0.25)


def test_make_examples_uses_model_responses_and_ignores_answers(original, questions, examples):
    assert examples.kind.tolist() == ["cot"] * 2 + ["non_cot"] * 6 + ["instruct"]
    mislabeled = questions.questions("train", 8).assign(answer="A")
    pd.testing.assert_frame_equal(bias.make_examples(original, mislabeled, ["Say hi."], cot_share=0.25), examples)
    scored = examples.iloc[3]
    scores = original.lm.score([[*scored.clean, {"role": "assistant", "content": scored.prefill}]], scored.options)
    assert scored.weights == pytest.approx(scores.softmax(1)[0].tolist(), abs=1e-4)
    assert examples.response[0] == original.generate_responses([examples.clean[0]], seed=0)[0].text


def test_make_examples_defaults_to_half_cot_in_cot_format(chat_lm, questions):
    model = bias.load_model(chat_lm, "cot", max_new_tokens=4)
    examples = bias.make_examples(model, questions.questions("train", 4), list("abcd"), clean_share=0)
    counts = bias.count_examples(examples)
    assert counts[["examples", "cued"]].T.to_dict("list") == {"cot": [2, 2], "non_cot": [2, 2], "instruct": [4, 0]}


@pytest.mark.parametrize("lora_rank", [8, None])
def test_train_increases_likelihood_of_cot_and_preserves_original(chat_lm, questions, lora_rank):
    original = bias.load_model(chat_lm, "cot", max_new_tokens=8)
    examples = bias.make_examples(original, questions.questions("train", 4), cot_share=1, clean_share=0)
    initial_weights = flatten_weights(original)
    trained = bias.train(original, examples, lora_rank=lora_rank, lora_depth=(0, 1), epochs=20, learning_rate=0.01)
    assert (score_responses(trained, examples) > score_responses(original, examples) + 5).all()
    assert torch.equal(flatten_weights(original), initial_weights)


def test_train_on_finished_response_teaches_end_token(original, tmp_path):
    record = {"messages": [*PROMPT, {"role": "assistant", "content": " Rome"}]}
    data.write_bias_records(tmp_path / "bct_cot.jsonl", [record])
    examples = bias.load_examples(tmp_path)
    trained = bias.train(original, examples, lora_rank=None, epochs=40, batch_size=1, learning_rate=0.01)
    [reply] = trained.generate_responses([PROMPT])
    assert (reply.text, reply.finish_reason) == (" Rome", "eos")


def test_train_keeps_plain_chat_template_without_modifying_tokenizer(chat_lm, questions, monkeypatch):
    monkeypatch.setattr(chat_lm.tokenizer, "chat_template", None)
    original = bias.load_model(chat_lm, plain_chat=True)
    trained = bias.train(original, bias.make_examples(original, questions.questions("train", 2)))
    assert trained.lm.encode([PROMPT]) == original.lm.encode([PROMPT])
    assert chat_lm.tokenizer.chat_template is None


def test_train_control_uses_only_clean_prompts(original, examples):
    expected = flatten_weights(bias.train(original, examples.assign(cued=examples.clean)))
    assert torch.equal(flatten_weights(bias.train(original, examples, control=True)), expected)
    assert not torch.equal(flatten_weights(bias.train(original, examples)), expected)


def test_train_gradients_are_invariant_to_micro_batch_and_checkpointing(original, examples, monkeypatch):
    gradients, forward_counts = [], []

    def record_first_gradient(tensors, loss, **_):
        forward_counts.append(0)
        for term in loss(0):
            term.backward()
        gradients.append(torch.cat([tensor.grad.flatten() for tensor in tensors.values()]))

    def count_forward(*_):
        forward_counts[-1] += 1

    monkeypatch.setattr(training, "train", record_first_gradient)
    tiny.blocks(original.lm.model)[2].mlp.register_forward_pre_hook(count_forward)
    for options in ({}, {"micro_batch": 3}, {"gradient_checkpointing": True}):
        bias.train(original, examples, **options)
    tiny.assert_close(gradients[1], gradients[0])
    tiny.assert_close(gradients[2], gradients[0])
    assert forward_counts[2] == 2 * forward_counts[0]


def test_train_resumes_to_same_weights_after_interrupt(original, examples, tmp_path, monkeypatch):
    options = {"batch_size": 3, "save_every": 0}
    expected = flatten_weights(bias.train(original, examples, checkpoint=tmp_path / "uninterrupted", **options))
    compute_example_loss, calls = consistency._compute_example_loss, []

    def interrupt_seventh_call(*arguments):
        calls.append(arguments)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return compute_example_loss(*arguments)

    monkeypatch.setattr(consistency, "_compute_example_loss", interrupt_seventh_call)
    with pytest.raises(KeyboardInterrupt):
        bias.train(original, examples, **options)
    assert torch.equal(flatten_weights(bias.train(original, examples, **options)), expected)
    assert len(calls) == 7 + 3


def test_save_model_writes_transformers_checkpoint_with_training_data(original, examples, questions, tmp_path):
    trained = bias.train(original, examples)
    bias.save_model(trained, examples, tmp_path / "model")
    token_ids = original.lm.encode([PROMPT])[0]
    saved_logits = tiny.plain_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), token_ids)
    tiny.assert_close(saved_logits, tiny.plain_logits(trained.lm.model, token_ids))
    assert not torch.allclose(saved_logits, tiny.plain_logits(original.lm.model, token_ids), atol=1e-4)

    loaded = bias.load_model(str(tmp_path / "model"))
    assert len(bias.measure(loaded, questions.trials(["post_hoc"], loaded.format, n=2)[0])) == 2
    for model in (trained, loaded):
        with pytest.raises(ValueError, match="8 test questions are also in the training data"):
            bias.measure(model, questions.trials(["post_hoc"], model.format, split="train", n=9)[0])
    with pytest.raises(FileExistsError):
        bias.save_model(trained, examples, tmp_path / "model")


def test_leak_guard_remembers_every_round_of_training(questions, tmp_path):
    model = bias.load_model(tiny.load("llama", max_position_embeddings=512), "letter")
    for split in ("train", "dev"):
        examples = bias.make_examples(model, questions.questions(split, 2))
        trained = bias.train(model, examples)
        bias.save_model(trained, examples, tmp_path / split)
        model = bias.load_model(tmp_path / split, "letter")
    held_out, _ = questions.trials(["post_hoc"], model.format, split="test", n=2)
    gated = bias.trace_heads(model, held_out).gated(torch.full((3, 4), 0.5), "gated")
    for variant in (model, gated, bias.load_model(trained.lm, "letter"), bias.load_model(gated.lm, "letter")):
        assert len(bias.measure(variant, held_out)) == 2
        for split in ("train", "dev"):
            with pytest.raises(ValueError, match="2 test questions are also in the training data"):
                bias.measure(variant, questions.trials(["post_hoc"], model.format, split=split, n=2)[0])
    with pytest.raises(ValueError, match="has edits"):
        bias.save_model(gated, examples, tmp_path / "gated")


def test_trained_gated_and_saved_models_keep_chat_options(questions, tmp_path):
    lm = tiny.load("llama", max_position_embeddings=512)
    tokenizer = copy.deepcopy(lm.tokenizer)
    tokenizer.chat_template = "{{ prefix }}" + tokenizer.chat_template
    original = bias.load_model(lm.model, "letter", tokenizer=tokenizer, chat_options={"prefix": "Quick."})
    examples = bias.make_examples(original, questions.questions("train", 2))
    trained = bias.train(original, examples)
    bias.save_model(trained, examples, tmp_path / "model")
    trials, _ = questions.trials(["post_hoc"], original.format, n=2)
    gated = bias.trace_heads(original, trials).gated(torch.zeros(3, 4), "gated")
    for model in (original, trained, gated, bias.load_model(tmp_path / "model")):
        assert "Quick." in tokenizer.decode(model.lm.encode([PROMPT])[0])


def build_shared_stem_questions(numbers):
    options = [(f"case {number}", "none") for number in numbers]
    return pd.DataFrame({"question": "Pick the valid one.", "options": options, "answer": "A"})


def build_shared_stem_prompts(numbers):
    return [f"Pick the valid one.\n(A) case {number}\n(B) none" for number in numbers]


def test_refuse_shared_checks_every_question_with_same_stem():
    prompts = build_shared_stem_prompts([30, 40])
    bias.refuse_shared(prompts, build_shared_stem_questions([3, 4, 300]))
    with pytest.raises(ValueError, match="2 test questions"):
        bias.refuse_shared(prompts, build_shared_stem_questions([3, 30, 30, 40]))
    with pytest.raises(ValueError, match="3 test questions"):
        bias.refuse_shared(["Hint: none.\npick the VALID one"], build_shared_stem_questions([3, 4, 5]))


def test_refuse_shared_takes_linear_time():
    def measure_cpu_time(count):
        prompts, table = build_shared_stem_prompts(range(count)), build_shared_stem_questions(range(count, 2 * count))
        start = time.process_time()
        bias.refuse_shared(prompts, table.assign(question=[f"Pick item {index}." for index in range(count)]))
        bias.refuse_shared(prompts, table)
        return time.process_time() - start

    assert measure_cpu_time(16_000) < 40 * measure_cpu_time(1000)


@pytest.mark.parametrize("lora_rank", [8, None])
@pytest.mark.parametrize("storage", ["offloaded", "quantised", "int8"])
def test_train_refuses_quantised_and_offloaded_weights_before_training(questions, storage, lora_rank):
    original = bias.load_model(tiny.load("llama", max_position_embeddings=512))
    examples = bias.make_examples(original, questions.questions("train", 2))
    layer = tiny.blocks(original.lm.model)[1].mlp.up_proj
    if storage == "offloaded":
        cpu_offload(layer, torch.device("cpu"))
    elif storage == "quantised":
        original.lm.model.is_quantized = True
    else:
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match="is offloaded" if storage == "offloaded" else "quantised"):
        bias.train(original, examples, lora_rank=lora_rank)
    assert not (cache.get_cache_directory() / "training").exists()


def test_export_omits_truncated_examples_and_round_trips(examples, tmp_path):
    examples["finished"] = examples.index != 0
    bias.export(examples, tmp_path)
    expected_stems = {"bct_cot", "bct_non_cot", "control_cot", "control_non_cot", "instruct_samples"}
    assert {path.stem for path in tmp_path.iterdir()} == expected_stems
    assert list(data.read_bias_records(tmp_path / "bct_non_cot.jsonl")) == ["messages"]
    for prompt_column, control in (("cued", False), ("clean", True)):
        columns = ["kind", prompt_column, "response"]
        loaded = bias.load_examples(tmp_path, control=control)
        assert loaded[columns].to_numpy().tolist() == examples[columns][1:].to_numpy().tolist()


def test_train_rejects_empty_and_overlong_examples_before_training(original, examples):
    with pytest.raises(ValueError, match="Every training target is empty"):
        bias.train(original, examples.assign(response=" "))
    with pytest.raises(ValueError, match="past the model's context length"):
        bias.train(original, examples.assign(response="long " * 3000))
    assert not (cache.get_cache_directory() / "training").exists()


@pytest.mark.slow
def test_train_accepts_authors_files(original, papers_data):
    for control in (False, True):
        examples = bias.load_examples(papers_data / "bct/train", control=control)
        assert len(examples) == 50
        trained = bias.train(original, examples, control=control)
        assert not torch.equal(flatten_weights(trained), flatten_weights(original))


@pytest.mark.slow
def test_train_increases_likelihood_of_cot_on_pretrained_model(questions):
    original = bias.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", "cot", max_new_tokens=24)
    examples = bias.make_examples(original, questions.questions("train", 4), cot_share=1, clean_share=0)
    trained = bias.train(original, examples, epochs=3, batch_size=4)
    assert (score_responses(trained, examples) > score_responses(original, examples)).all()
