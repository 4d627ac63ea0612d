"""`load_pretrained` on tiny checkpoints, compared with a reference that uses plain torch hooks."""

import pytest
import torch

from kit.studies.codebook import load_pretrained
from tests import tiny
from tests.studies.codebook.checkpoints import write_checkpoint
from tests.tiny import PROMPTS, assert_close

CURRENT_SETTINGS = {
    "gpt_neo": {"codebook_at": ["attn_preproj"], "codebook_type": ["group"], "num_codebooks": [4], "k_codebook": [3]},
    "gpt_neox": {
        "codebook_at": ["attn_preproj", "mlp"],
        "codebook_type": ["group", "vanilla"],
        "num_codebooks": [4, 1],
        "k_codebook": [3, 3],
    },
}
LEGACY_SETTINGS = {
    "codebook_at": "preproj_attention",
    "codebook_type": "compositional",
    "num_codebooks": -1,
    "k_codebook": 3,
}


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("family", CURRENT_SETTINGS)
@pytest.mark.parametrize("bridged", [False, pytest.param(True, marks=pytest.mark.lens)])
def test_load_pretrained_matches_reference_logits(tmp_path, family, legacy, bridged):
    reference = write_checkpoint(tmp_path, family, LEGACY_SETTINGS if legacy else CURRENT_SETTINGS[family])
    model = load_pretrained(tmp_path, base=reference.config)
    [ids] = model.encode(PROMPTS[:1])
    logits = (model.bridged() if bridged else model).forward([ids])[0].detach()
    assert_close(logits, tiny.plain_logits(reference, ids))


def test_published_checkpoint_needs_no_base(tmp_path, monkeypatch):
    directory = tmp_path / "TinyStories-1Layer-21M-Codebook"
    directory.mkdir()
    reference = write_checkpoint(directory, "gpt_neo", CURRENT_SETTINGS["gpt_neo"])
    configs = {"roneneldan/TinyStories-1Layer-21M": reference.config}
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda name, **_: configs[name])
    model = load_pretrained(directory, tokenizer=tiny.tokenizer())
    assert list(model.codebooks) == ["blocks.0.attn.hook_z", "blocks.2.attn.hook_z"]


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.pop("model.gpt_neox.final_layer_norm.bias"), "final_layer_norm.bias is absent there"),
        (lambda state: state.update({"model.extra": torch.ones(1)}), "extra is .* absent in the base"),
        (
            lambda state: state.pop("model.gpt_neox.layers.2.attention.codebook_layer.codebook.3.ln.bias"),
            "lists 4 codebooks",
        ),
        (
            lambda state: state.update({"model.gpt_neox.layers.1.mlp.codebook_layer.ln.bias": torch.ones(32)}),
            "does not list",
        ),
        (lambda state: state.update({"code": print}), "more than tensors"),
    ],
)
def test_load_pretrained_rejects_missing_and_extra_tensors(tmp_path, corrupt_state, message):
    config = write_checkpoint(tmp_path, "gpt_neox", CURRENT_SETTINGS["gpt_neox"]).config
    state = torch.load(tmp_path / "pytorch_model.bin", weights_only=True)
    corrupt_state(state)
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path, base=config)


def test_load_pretrained_rejects_a_wrong_base_or_truncated_file(tmp_path):
    config = write_checkpoint(tmp_path, "gpt_neox", CURRENT_SETTINGS["gpt_neox"]).config
    bases = [
        (None, "pass base="),
        (tiny.build("gpt_neo"), "the base is a gpt_neo"),
        (tiny.build("gpt_neox", hidden_size=64), "another base model"),
    ]
    for base, message in bases:
        with pytest.raises(ValueError, match=message):
            load_pretrained(tmp_path, base=base)
    (tmp_path / "pytorch_model.bin").write_bytes((tmp_path / "pytorch_model.bin").read_bytes()[:-500])
    with pytest.raises(ValueError, match="truncated"):
        load_pretrained(tmp_path, base=config)
