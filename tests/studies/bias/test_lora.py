"""Trained models that are saved as peft adapters."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kit
from kit import store
from kit.studies import bias
from kit.studies.bias import lora
from tests import tiny

TOKEN_IDS = [0, 7, 30, 12, 99]


def save_and_load_base(directory, family="llama", **options):
    tiny.build(family, max_position_embeddings=512).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return bias.load_model(directory, **options)


def train_on_split(model, questions, split, **options):
    examples = bias.make_examples(model, questions.questions(split, 2), clean_share=0)
    return bias.train(model, examples, learning_rate=0.02, **options), examples


def assert_same_logits(actual_model, expected_model, tolerance=1e-4):
    actual, expected = (tiny.plain_logits(model, TOKEN_IDS) for model in (actual_model, expected_model))
    tiny.assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_adapter_from_cached_checkpoint_opens_in_peft_and_kit(family, questions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = save_and_load_base("base", family)
    uncached, _ = train_on_split(original, questions, "train")
    loaded_paths, load_tensors = [], store.load_tensors
    monkeypatch.setattr(
        store, "load_tensors", lambda path, *rest: loaded_paths.append(path) or load_tensors(path, *rest)
    )
    trained, examples = train_on_split(original, questions, "train")
    assert len(loaded_paths) == 1
    bias.save_model(trained, examples, directory := tmp_path / "adapter", merge=False)
    assert not (directory / "model.safetensors").exists()

    monkeypatch.chdir(directory)  # where the base model's relative path is invalid
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(directory), uncached.lm.model)
    with pytest.raises(AssertionError):
        assert_same_logits(original.lm.model, uncached.lm.model)
    for loaded in (bias.load_model(directory), bias.load_model(kit.load(directory))):
        assert_same_logits(loaded.lm.model, uncached.lm.model)
        with pytest.raises(ValueError, match="2 test questions are also in the training data"):
            bias.measure(loaded, questions.trials(["post_hoc"], loaded.format, split="train", n=3)[0])


@pytest.mark.parametrize("first_round", ["in memory", "adapter", "merged"])
def test_adapter_holds_both_rounds_of_training(first_round, questions, tmp_path):
    first, examples = train_on_split(save_and_load_base(tmp_path / "base"), questions, "train", lora_mlp=False)
    if first_round != "in memory":
        bias.save_model(first, examples, tmp_path / "first", merge=first_round == "merged")
        reloaded = bias.load_model(tmp_path / "first")
        bias.save_model(reloaded, examples, tmp_path / "copy")
        assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "copy"), first.lm.model)
        first = reloaded
    first_logits = tiny.plain_logits(first.lm.model, TOKEN_IDS)
    second, examples = train_on_split(first, questions, "dev", lora_rank=2, lora_depth=(0, 0.7))
    assert torch.equal(tiny.plain_logits(first.lm.model, TOKEN_IDS), first_logits)

    bias.save_model(second, examples, tmp_path / "second", merge=False)
    config = json.loads((tmp_path / "second/adapter_config.json").read_text())
    expected_base, expected_rank = ("first", 2) if first_round == "merged" else ("base", 10)
    assert (config["base_model_name_or_path"], config["r"]) == (str(tmp_path / expected_base), expected_rank)
    loaded = bias.load_model(tmp_path / "second")
    assert_same_logits(loaded.lm.model, second.lm.model)
    for split in ("train", "dev"):
        with pytest.raises(ValueError, match="2 test questions are also in the training data"):
            bias.measure(loaded, questions.trials(["post_hoc"], loaded.format, split=split, n=2)[0])


def test_adapter_of_half_precision_model_agrees_within_rounding(questions, tmp_path):
    trained, examples = train_on_split(save_and_load_base(tmp_path / "base", dtype="bfloat16"), questions, "train")
    bias.save_model(trained, examples, tmp_path / "adapter", merge=False)
    assert_same_logits(kit.load(tmp_path / "adapter", dtype="bfloat16").model, trained.lm.model, 0.05)


def test_save_model_refuses_adapter_that_would_not_reproduce_the_model(questions, tmp_path):
    original = save_and_load_base(tmp_path / "base")
    adapted, examples = train_on_split(original, questions, "train")
    with pytest.raises(ValueError, match="holds the base model"):
        bias.save_model(adapted, examples, tmp_path / "base", merge=False, overwrite=True)
    fully_tuned, _ = train_on_split(adapted, questions, "train", lora_rank=None)
    for message, model in {
        "trained in full, with lora_rank=None": fully_tuned,
        "would not reproduce the weight": train_on_split(fully_tuned, questions, "train")[0],
        "not loaded from one": bias.train(bias.load_model(tiny.load("llama", max_position_embeddings=512)), examples),
    }.items():
        with pytest.raises(ValueError, match=message):
            bias.save_model(model, examples, tmp_path / "adapter", merge=False)
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"lora_alpha": 40}])
def test_merge_adapter_applies_scaling_and_refuses_other_variants(options):
    model = tiny.build("llama")
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))
    expected = tiny.plain_logits(model, TOKEN_IDS)
    if "lora_alpha" in options:
        tiny.assert_close(tiny.plain_logits(lora.merge_adapter(model), TOKEN_IDS), expected)
    else:
        with pytest.raises(ValueError, match="not a single, active, plain LoRA"):
            lora.merge_adapter(model)


def test_attached_adapter_has_the_gradients_of_peft(lm):
    lora.attach_adapter(lm, rank=4, depths=(0, 1), include_mlp=True, seed=0)
    weights = [torch.nn.init.normal_(weight, std=0.1) for weight in lm.model.parameters() if weight.requires_grad]

    def compute_gradients():
        loss = lm.model(torch.tensor([TOKEN_IDS, TOKEN_IDS[::-1]])).logits.square().mean()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])

    actual = compute_gradients()
    for layer in lm.model.modules():
        if hasattr(layer, "base_layer"):
            del layer.forward
    tiny.assert_close(actual, compute_gradients(), 1e-5)


@pytest.mark.real
def test_adapter_of_hub_model_is_small_and_pins_its_revision(questions, tmp_path):
    original = bias.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    bias.save_model(*train_on_split(original, questions, "train"), tmp_path, merge=False)
    assert (tmp_path / "adapter_model.safetensors").stat().st_size == pytest.approx(5.9e6, rel=0.01)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    name, details = original.lm.backend.source
    assert (config["base_model_name_or_path"], config["revision"]) == (name, details["revision"])
    assert len(config["revision"]) == 40
