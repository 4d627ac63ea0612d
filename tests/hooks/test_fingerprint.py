import copy
import functools

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import decoders, normalizers

import kit
from kit import cache
from kit.hooks import Add, fingerprint
from tests import tiny
from tests.hooks.model_types import build_model


@pytest.fixture
def lm():
    return kit.load(tiny.build("llama"), tokenizer=copy.deepcopy(tiny.tokenizer()))


def get_mlp(lm):
    return tiny.blocks(lm.model)[1].mlp


CHANGES = {
    "unused embedding row": lambda lm: lm.model.get_input_embeddings().weight.data[200].add_(1e-6),
    "weight through numpy": lambda lm: get_mlp(lm).up_proj.weight.detach().numpy()[0].fill(0),
    "unsaved buffer": lambda lm: lm.model.model.rotary_emb.inv_freq[-1].mul_(1.001),
    "module attribute": lambda lm: setattr(lm.model.model.norm, "variance_epsilon", 2e-6),
    "swapped module": lambda lm: setattr(get_mlp(lm), "act_fn", torch.nn.SiLU()),
    "config": lambda lm: setattr(lm.model.config, "sliding_window", 20),
    "dtype": lambda lm: lm.model.double(),
    "eos ids": lambda lm: setattr(lm.model.generation_config, "eos_token_id", [1, 9]),
    "eos token": lambda lm: setattr(lm.tokenizer, "eos_token", "<s>"),
    "normalizer": lambda lm: setattr(lm.tokenizer.backend_tokenizer, "normalizer", normalizers.NFKC()),
    "decoder": lambda lm: setattr(lm.tokenizer.backend_tokenizer, "decoder", decoders.Fuse()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_fingerprint_changes_with_model_state(lm, change):
    original = lm.fingerprint()
    CHANGES[change](lm)
    assert lm.fingerprint() not in (original, None)


def test_fingerprint_is_unchanged_by_use_copying_and_emptied_cache(lm, tmp_path, monkeypatch):
    original = lm.fingerprint()
    lm.generate(tiny.PROMPTS, 2)
    lm.model(torch.tensor([[2, 3]]), output_hidden_states=True)  # installs hooks of transformers
    lm.tokenizer("Hello", truncation=True, max_length=2)
    lm.model.train()
    assert lm.fingerprint() == lm.copy().fingerprint() == original
    monkeypatch.setenv("KIT_CACHE", str(tmp_path))
    assert lm.fingerprint() == original


def test_fingerprint_changes_with_library_version(lm, monkeypatch):
    original = lm.fingerprint()
    monkeypatch.setattr("transformers.__version__", "99.0")
    assert lm.fingerprint() != original


def test_fingerprint_changes_with_patched_library_function(lm, monkeypatch):
    original = lm.fingerprint()
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.zeros_like)
    assert lm.fingerprint() != original


def test_fingerprint_tolerates_rounding_and_corrupt_reference(lm, monkeypatch):
    original, compute_output = lm.fingerprint(), fingerprint._compute_output
    [path] = (cache.get_cache_directory() / "references").iterdir()
    path.write_bytes(b"corrupt")
    assert lm.fingerprint() == original
    monkeypatch.setattr(fingerprint, "_compute_output", lambda *args: compute_output(*args) * (1 + 1e-6))
    assert lm.fingerprint() == original


def test_fingerprint_covers_disabled_adapter_that_has_no_effect_on_reference_input():
    peft_model = get_peft_model(tiny.build("llama"), LoraConfig(target_modules=["q_proj"]))
    lm = kit.load(peft_model, tokenizer=tiny.tokenizer())
    enabled = lm.fingerprint()
    with peft_model.disable_adapter():
        assert lm.fingerprint() not in (enabled, None)
    assert lm.fingerprint() == enabled


def test_fingerprint_is_none_with_user_code(lm, monkeypatch):
    class CustomActivation(torch.nn.SiLU):
        pass

    def fail_if_called(*args):
        raise AssertionError("The hook ran on the reference input.")

    original, mlp = lm.fingerprint(), get_mlp(lm)
    global_hook = torch.nn.modules.module.register_module_forward_hook
    for register_hook in (mlp.register_forward_hook, mlp.register_forward_pre_hook, global_hook):
        with register_hook(fail_if_called):
            assert lm.fingerprint() is None
    assert lm.with_edits(Add("blocks.1.hook_mlp_out", 1)).fingerprint() is None
    assert lm.fingerprint() == original

    wrapper = functools.wraps(type(mlp).forward)(lambda self, x: x)
    for target, name, value in [
        (type(mlp), "forward", wrapper),
        (mlp, "act_fn", CustomActivation()),
        (mlp, "forward", functools.partial(wrapper, mlp)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert lm.fingerprint() is None


def test_fingerprint_covers_offloaded_weights(tmp_path):
    def compute_offloaded_fingerprint(scale, offload_name):
        model = tiny.build("llama")
        tiny.blocks(model)[1].mlp.up_proj.weight.data[0, 0] *= scale  # too small a change to show in the output
        model.save_pretrained(tmp_path / "model")
        return tiny.load_offloaded(tmp_path / "model", tmp_path / offload_name).fingerprint()

    original = compute_offloaded_fingerprint(1, "first")
    assert original is not None
    assert compute_offloaded_fingerprint(1, "second") == original != compute_offloaded_fingerprint(1.0001, "third")


@pytest.mark.parametrize("model_type", tiny.CLASSIFIERS)
def test_classifier_fingerprint_excludes_only_final_layer(model_type):
    classifier = tiny.classifier(model_type)
    original = classifier.fingerprint()
    classifier.logits(["One text"])
    classifier.head.weight.data.zero_()
    assert classifier.fingerprint() == original
    classifier.model.get_input_embeddings().weight.data[200] += 1
    assert classifier.fingerprint() not in (original, None)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fingerprint_is_stable_for_each_family(family):
    lm = tiny.load(family)
    original = lm.fingerprint()
    lm.score(tiny.PROMPTS[:1], [" Rome"])
    assert original is not None
    assert lm.fingerprint() == original


def test_fingerprint_supports_model_without_attention_cache():
    assert kit.load(build_model("jamba"), tokenizer=tiny.tokenizer()).fingerprint() is not None
