"""peft adapters, and offloaded or quantised weights: they work, or are refused before any work."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import kit
from kit import provenance
from kit.hooks import NextToken
from tests import tiny
from tests.tiny import PROMPTS, assert_close

OLD_COMMIT, NEW_COMMIT, ADAPTER_COMMIT = (character * 40 for character in "abc")


@pytest.fixture
def base(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def add_lora(model, **options):
    return get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **options))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def add_to_hub_cache(cache_directory, name, commit, files):
    repository = cache_directory / f"models--{name.replace('/', '--')}"
    shutil.copytree(files, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


@pytest.mark.parametrize("renamed_count", [1, 6])
def test_adapter_with_mismatched_keys_is_rejected(base, tmp_path, renamed_count):
    add_lora(kit.load(base).model).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    for key in list(weights)[:renamed_count]:
        weights[key.replace("layers", "blocks")] = weights.pop(key)
    save_file(weights, path)
    with pytest.raises(ValueError, match="do not match its base model"):
        kit.load(tmp_path / "adapter")


def test_activated_lora_is_rejected_however_it_arrives(base, tmp_path):
    lm = kit.load(base)
    adapted = add_lora(lm.model, task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    adapted.save_pretrained(tmp_path / "adapter")
    for call in lambda: kit.load(adapted), lambda: kit.load(tmp_path / "adapter"), lambda: lm.generate("Hi"):
        with pytest.raises(ValueError, match=r"alora_invocation_tokens=\[5\]"):
            call()


def test_hub_adapter_loads_its_pinned_base_revision(base, tmp_path):
    hub_cache, adapted = tmp_path / "hub", add_lora(kit.load(base).model, task_type="CAUSAL_LM")
    adapted.save_pretrained(tmp_path / "adapter")
    update_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="lab/base", revision=OLD_COMMIT)
    add_to_hub_cache(hub_cache, "lab/adapter", ADAPTER_COMMIT, tmp_path / "adapter")
    add_to_hub_cache(hub_cache, "lab/base", OLD_COMMIT, base)
    tiny.build("llama", initializer_range=0.1).save_pretrained(
        add_to_hub_cache(hub_cache, "lab/base", NEW_COMMIT, base)
    )

    lm = kit.load("lab/adapter", revision=ADAPTER_COMMIT, cache_dir=hub_cache, local_files_only=True)
    details = provenance.Provenance().export_inputs()["models"]["lab/adapter"]
    assert (details["revision"], details["base_revision"]) == (ADAPTER_COMMIT, OLD_COMMIT)
    assert_close(lm.score(PROMPTS, [" Rome"]), kit.load(adapted).score(PROMPTS, [" Rome"]))


def test_sequence_classification_adapter_loads_with_its_head(base, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, use_kernels=False)
    adapted = add_lora(model, task_type="SEQ_CLS")
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = torch.cat([adapted(torch.tensor([tiny.tokenizer().encode(text)])).logits for text in PROMPTS])
    for labels in None, ["low", "middle", "high"]:
        classifier = kit.load(tmp_path / "adapter", labels=labels)
        assert classifier.labels == (labels or ["LABEL_0", "LABEL_1", "LABEL_2"])
        assert_close(classifier.logits(PROMPTS), expected)
    with pytest.raises(ValueError, match="head of 3 classes"):
        kit.load(tmp_path / "adapter", labels=["low", "high"])
    update_json(tmp_path / "adapter" / "adapter_config.json", task_type="TOKEN_CLS")
    with pytest.raises(ValueError, match="task_type='TOKEN_CLS'"):
        kit.load(tmp_path / "adapter")


def test_language_model_adapter_with_labels_gets_zero_head(base, tmp_path):
    add_lora(kit.load(base).model, task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    assert not kit.load(tmp_path / "adapter", labels=["low", "high"]).logits(PROMPTS).any()


def test_next_token_reads_offloaded_unembedding(base, tmp_path):
    lm = kit.load(base, device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path / "offload")
    assert lm.model.lm_head.weight.is_meta
    actual, expected = (NextToken(model, [" Paris", " Rome"]).logits(PROMPTS) for model in (lm, kit.load(base)))
    assert_close(actual, expected)


def test_classifier_reads_offloaded_head(tmp_path):
    expected = tiny.classifier("bert")
    expected.model.save_pretrained(tmp_path / "bert")
    offloading = {
        "device_map": {"bert": "cpu", "dropout": "cpu", "classifier": "disk"},
        "offload_folder": tmp_path / "offload",
    }
    classifier = kit.load(tmp_path / "bert", tokenizer=expected.tokenizer, **offloading)
    assert classifier.head.weight.is_meta
    assert_close(classifier.logits(PROMPTS), expected.logits(PROMPTS))
    with pytest.raises(ValueError, match="cannot be offloaded"):
        kit.load(tmp_path / "bert", tokenizer=expected.tokenizer, labels=["low", "middle", "high"], **offloading)


def test_adapter_on_offloaded_weights_is_rejected(base, tmp_path):
    add_lora(kit.load(base).model).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="offloaded weights"):
        kit.load(
            tmp_path / "adapter", device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path / "offload"
        )


def test_next_token_rejects_packed_unembedding():
    lm = tiny.load("llama")
    lm.model.lm_head.weight = torch.nn.Parameter(torch.zeros(100, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(ValueError, match="out of any quantisation"):
        NextToken(lm, [" Paris", " Rome"])
