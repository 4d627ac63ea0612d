"""Caches, journals and checkpoints of every study return only what the model gives now."""

import copy
import functools
import itertools
from contextlib import suppress

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers

import kit
from kit import cache
from kit.studies import bias, codebook, contrastive
from tests import tiny
from tests.released.stored_files import count_updates

CHAT = [{"role": "user", "content": "Name a city"}]
OPTIONS = ["Paris", "Rome"]
SEQUENCES = [list(range(start, start + 6)) for start in range(2, 10)]


def load_chat_model(**overrides):
    model = tiny.build("llama", max_position_embeddings=2048, **overrides)
    return kit.load(model, tokenizer=copy.deepcopy(tiny.tokenizer()))


def assert_scores_are_current(model):
    [scores] = model.score_options([CHAT], [OPTIONS])
    [expected] = model.lm.score([model.prefilled(CHAT, model.format)], model.format.continuations(OPTIONS)).tolist()
    assert scores == pytest.approx(expected)
    return scores


def test_local_answers_follow_adapter_hook_and_weights():
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft_model = get_peft_model(tiny.build("llama"), config)
    model = bias.load_model(kit.load(peft_model, tokenizer=tiny.tokenizer()), "text")
    embedding = model.lm.model.get_input_embeddings()
    [city_id] = model.lm.encode(["y"])[0][1:]

    def scale_one_token(module, args, output):
        return output * torch.where(args[0] == city_id, -3, 1)[..., None]

    results = [assert_scores_are_current(model)]
    with peft_model.disable_adapter():
        results.append(assert_scores_are_current(model))
    with embedding.register_forward_hook(scale_one_token):
        results.append(assert_scores_are_current(model))
    assert assert_scores_are_current(model) == results[0]
    embedding.weight.data[city_id] = 1
    results.append(assert_scores_are_current(model))
    assert len(set(map(tuple, results))) == 4
    assert not (cache.get_cache_directory() / "journals").exists()
    assert len(list((cache.get_cache_directory() / "answers").iterdir())) == 3


def test_local_answers_follow_date_in_chat_template(monkeypatch):
    lm = load_chat_model()
    model, render = bias.load_model(lm, "text"), lm.tokenizer.apply_chat_template
    lm.tokenizer.chat_template = "{{ today }}" + tiny.CHAT_TEMPLATE
    results = []
    for today in ("1 May", "2 May"):
        monkeypatch.setattr(lm.tokenizer, "apply_chat_template", functools.partial(render, today=today))
        results.append(assert_scores_are_current(model))
    assert results[0] != results[1]


def test_local_replies_follow_eos_token_ids():
    model = bias.load_model(load_chat_model(), "cot", max_new_tokens=3)
    assert model.generate_responses([CHAT])[0].finish_reason == "length"
    model.lm.model.generation_config.eos_token_id = list(range(len(model.lm.tokenizer)))
    assert model.generate_responses([CHAT])[0].finish_reason == "eos"


def test_encodings_follow_normalizer_and_hook():
    classifier = kit.load(tiny.classifier().model, tokenizer=copy.deepcopy(tiny.encoder_tokenizer()))
    texts, results = ["Ada Lovelace"], []

    def check_encodings():
        results.append(contrastive.encode(classifier, texts).tobytes())
        assert results[-1] == classifier.represent(texts).numpy().tobytes()

    check_encodings()
    classifier.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    check_encodings()
    classifier.model.bert.pooler.register_forward_hook(lambda module, args, output: -output)
    check_encodings()
    assert len(set(results)) == 3


@functools.cache
def load_examples():
    return bias.make_examples(bias.load_model(load_chat_model(), "text"), bias.load_questions().questions("train", 4))


@functools.cache
def load_task():
    return contrastive.load_task("biographies", sizes=(16, 8, 8))


def train_codebooks(lm, **options):
    return codebook.finetune(lm, SEQUENCES, steps=4, save_every=0, **options).model


def train_consistency(lm, **options):
    examples = load_examples().head(4)
    return bias.train(bias.load_model(lm, "text"), examples, batch_size=1, save_every=0, **options).lm.model


def train_classifier(classifier, **options):
    options |= {"epochs": 1, "batch_size": 4, "save_every": 0}
    return contrastive.classifiers.finetune_classifier(classifier, load_task(), **options).model


TRAINERS = {
    "codebook": (load_chat_model, train_codebooks),
    "bias": (load_chat_model, train_consistency),
    "contrastive": (lambda **overrides: tiny.classifier("bert", load_task().labels, **overrides), train_classifier),
}


@pytest.mark.parametrize("study", TRAINERS)
def test_named_checkpoint_resumes_after_upgrade_and_rejects_other_model(study, tmp_path, monkeypatch):
    load_model, train = TRAINERS[study]
    expected, path = train(load_model()).state_dict(), tmp_path / "checkpoint"
    with suppress(KeyboardInterrupt), count_updates(interrupt_after=2):
        train(load_model(), checkpoint=path)

    other_weights, hooked = load_model(), load_model()
    other_weights.model.get_input_embeddings().weight.data[-1] += 1
    hooked.model.register_forward_hook(lambda *args: None)
    for other_model in (other_weights, hooked, load_model(hidden_act="relu")):
        with pytest.raises(ValueError, match="another model"):
            train(other_model, checkpoint=path)

    monkeypatch.setenv("KIT_CACHE", str(path / "unwritable"))
    monkeypatch.setattr("transformers.__version__", "99.0")
    monkeypatch.setattr("kit.hashing.hash_package", lambda: "other source")
    with count_updates() as counter:
        actual = train(load_model(option_of_later_release=True), checkpoint=path).state_dict()
    assert next(counter) == 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_default_checkpoint_follows_classifier_head():
    load_model, train = TRAINERS["contrastive"]
    classifier = load_model()
    first_weight = train(classifier).classifier.weight
    classifier.head.weight.data *= -1
    assert not torch.allclose(train(classifier).classifier.weight, first_weight)


def test_corrupt_checkpoint_is_rebuilt_in_cache_and_rejected_elsewhere(tmp_path):
    lm = load_chat_model()
    expected = train_codebooks(lm).state_dict()
    train_codebooks(lm, checkpoint=tmp_path / "checkpoint")
    for path in itertools.chain((cache.get_cache_directory() / "training").iterdir(), tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    torch.testing.assert_close(train_codebooks(lm).state_dict(), expected)
    with pytest.raises(ValueError, match="is corrupt"):
        train_codebooks(lm, checkpoint=tmp_path / "checkpoint")


@pytest.mark.parametrize("study", TRAINERS)
def test_training_rejects_quantized_weights(study):
    load_model, train = TRAINERS[study]
    model = load_model()
    layer = next(module for module in model.model.modules() if isinstance(module, torch.nn.Linear))
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match="quantization_config"):
        train(model)


def test_updates_to_offloaded_weights_are_rejected(tmp_path):
    lm = load_chat_model()
    lm.model.save_pretrained(tmp_path / "model")
    codebook.finetune(codebook.attach(lm, ["blocks.1.hook_mlp_out"], n_codes=8), SEQUENCES, steps=1).save(
        tmp_path / "finetuned"
    )
    offloaded, classifier = tiny.load_offloaded(tmp_path / "model", tmp_path / "offload"), TRAINERS["contrastive"][0]()
    classifier.head.to("meta")
    for update_weights in (
        lambda: train_codebooks(offloaded),
        lambda: train_consistency(offloaded),
        lambda: codebook.load(tmp_path / "finetuned", offloaded),
        lambda: train_classifier(classifier),
        lambda: contrastive.classifiers.fit_head(classifier, load_task()),
    ):
        with pytest.raises(ValueError, match="is offloaded"):
            update_weights()


def test_index_follows_hook_and_leaves_no_entry_for_it():
    model = codebook.attach(load_chat_model(), ["blocks.1.hook_mlp_out"], n_codes=16, k=1)
    corpus = codebook.Corpus.from_texts(model, tiny.PROMPTS[:1])
    [original_ids] = codebook.CodeIndex(model, corpus).ids.values()
    tiny.blocks(model.model)[0].register_forward_hook(lambda module, args, output: -output)
    [ids], [expected] = codebook.CodeIndex(model, corpus).ids.values(), model.codes(list(corpus)).values()
    assert np.array_equal(ids[0], expected[0, :, 0])
    assert not np.array_equal(ids, original_ids)
    assert len(list(cache.get_cache_directory().rglob("0.ids.npy"))) == 1


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"lora_rank": None}])
def test_trained_model_has_reproducible_fingerprint(options):
    lm = load_chat_model()
    trained, resumed = (
        kit.load(train_consistency(lm, **options), tokenizer=lm.tokenizer).fingerprint() for _ in range(2)
    )
    assert trained == resumed
    assert trained not in (lm.fingerprint(), None)
