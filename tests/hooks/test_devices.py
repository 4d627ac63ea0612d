"""Wherever the weights are, and in either precision, results are those of float32 on the CPU."""

import pytest
import torch
from transformers import LlamaConfig

import kit
from kit import memory, training
from kit.hooks import Add, ProjectOut, Replace
from kit.studies import codebook
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

SPLIT_DEVICE_MAP = {f"model.{name}": "cpu" for name in ("layers.1", "norm", "rotary_emb")} | {"lm_head": "disk"}
SPLIT_DEVICE_MAP |= {f"model.{name}": "disk" for name in ("embed_tokens", "layers.0", "layers.2")}
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACEMENTS = [
    pytest.param({"device": "cpu", "dtype": "bfloat16"}, id="cpu bfloat16"),
    pytest.param({"device_map": SPLIT_DEVICE_MAP, "dtype": "float32"}, id="split with disk offload"),
    pytest.param({"device": "cuda", "dtype": "float32"}, id="gpu float32", marks=requires_gpu),
    pytest.param({"device": "cuda", "dtype": "bfloat16"}, id="gpu bfloat16", marks=requires_gpu),
]


@pytest.fixture(params=PLACEMENTS)
def placed_model(request, tmp_path):
    """Return the model with one of the placements, a CPU float32 reference, and the tolerance."""
    tiny.build("llama").to(torch.bfloat16).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    offload = {"offload_folder": tmp_path / "offload"} if "device_map" in request.param else {}
    lm = kit.load(tmp_path / "model", **request.param, **offload)
    assert any(weight.is_meta for weight in lm.model.parameters()) == bool(offload)
    return lm, kit.load(tmp_path / "model", device="cpu"), 1e-4 if request.param["dtype"] == "float32" else 0.06


def test_edited_calls_match_cpu_float32(placed_model):
    lm, reference, tolerance = placed_model
    prompts, names = PROMPTS * 6, NAMES * 6
    vectors = torch.randn(len(prompts), 32, generator=torch.Generator().manual_seed(0))
    edits = [
        Add("blocks.1.hook_resid_post", vectors, at=names),
        ProjectOut("blocks.2.hook_mlp_out", basis=vectors[:2]),
        Replace("blocks.2.attn.hook_z", 0, heads=1),
    ]
    actual, expected = (model.read(prompts, lm.sites, at=names, edits=edits) for model in (lm, reference))
    for site in lm.sites:
        assert_close(actual[site], expected[site], tolerance)
    assert_close(*(model.score(prompts, [" Paris", " Rome or"], edits=edits) for model in (lm, reference)), tolerance)
    assert_close(*(model.forward(PROMPTS)[4].detach().float().cpu() for model in (lm, reference)), tolerance)

    # Half precision may flip a near-tie, so each token need only be about as likely as the best.
    for ids, result in zip(lm.encode(PROMPTS), lm.generate(PROMPTS, 6, details=True), strict=True):
        logits = tiny.plain_logits(reference.model, ids + result.token_ids[:-1])[len(ids) - 1 :]
        assert_close(logits[range(len(logits)), result.token_ids], logits.max(-1).values, tolerance)


def test_codebook_fit_and_index_match_cpu_float32(placed_model):
    lm, reference, tolerance = placed_model
    corpus = codebook.Corpus.from_texts(lm, PROMPTS)
    quantized = codebook.fit(lm, corpus, ["blocks.1.hook_mlp_out"], n_codes=8, k=2)
    assert codebook.CodeIndex(quantized, corpus).counts["blocks.1.hook_mlp_out"].sum() == 2 * (
        len(corpus.ids) - len(corpus)
    )
    loss, reference_loss = (
        codebook.evaluate(model, corpus).loss.sum() for model in (quantized, quantized.with_base_model(reference))
    )
    assert loss == pytest.approx(reference_loss, rel=tolerance)


def test_load_rejects_oversized_model_before_reading_weights(tmp_path):
    LlamaConfig(hidden_size=32768, intermediate_size=2**18, num_hidden_layers=100).save_pretrained(tmp_path)
    with pytest.raises(MemoryError, match=r"needs 11\d\d\d\.\d GiB .* dtype='bfloat16' to halve that"):
        kit.load(tmp_path, device="cpu")


def test_memory_check_applies_cgroup_limit(lm, tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    lm.copy()
    (tmp_path / "job" / "memory.max").write_text("1000\n")
    with pytest.raises(MemoryError, match="A copy of the model needs"):
        lm.copy()
    with pytest.raises(MemoryError, match="Training these weights needs"):
        training.train(dict(lm.model.named_parameters()), None, steps=1, learning_rate=1)


def test_read_rejects_oversized_prompt_before_tokenization(lm):
    with pytest.raises(ValueError, match="Row 1: the input has 5,000,001 characters"):
        lm.read(["a", "b" * 5_000_001], "hook_embed")


def test_load_with_auto_device_offloads_to_disk(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    lm = kit.load(tmp_path, device="auto", max_memory={"cpu": 120_000})
    assert any(weight.is_meta for weight in lm.model.parameters())
    assert lm.generate(PROMPTS, 3) == kit.load(tmp_path, device="cpu").generate(PROMPTS, 3)
