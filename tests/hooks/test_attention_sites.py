"""The attention sites and `hook_resid_mid`, against plain transformers on one prompt at a time."""

import pytest
import torch

import kit
from kit.hooks import Add, Replace
from tests import tiny
from tests.hooks.model_types import build_model
from tests.tiny import NAMES, PROMPTS, assert_close

PATTERN = "blocks.1.attn.hook_pattern"
MID = "blocks.1.hook_resid_mid"
# By family, the module that computes block 1's keys, and the columns of its last key head.
LAST_KEY_HEAD = {
    "gpt2": ("attn.c_attn", slice(56, 64)),
    "gpt_neox": ("attention.query_key_value", slice(80, 88)),
    "falcon_new": ("self_attention.query_key_value", slice(48, 56)),
    "llama": ("self_attn.k_proj", slice(8, 16)),
}


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "mistral_short_window", "gpt_neo_short_window", "bloom", "gpt_oss"]
)
@torch.no_grad()
def test_pattern_equals_eager_attention_weights(family):
    model = build_model(family) if family == "gpt_oss" else tiny.build(family)  # gpt-oss has attention sinks
    lm = kit.load(model, tokenizer=tiny.tokenizer())
    patterns = lm.read(PROMPTS, PATTERN, at=NAMES)
    prompts = lm.encode(PROMPTS)
    assert patterns.shape == (len(PROMPTS), 4, max(map(len, prompts)))
    model.config._attn_implementation = "eager"
    for pattern, ids, [position] in zip(patterns, prompts, lm.positions(PROMPTS, NAMES), strict=True):
        expected = model(torch.tensor([ids]), output_attentions=True).attentions[1][0, :, position]
        assert_close(pattern[:, : len(ids)], expected)
        assert not pattern[:, position + 1 :].any()


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2", "bloom"])
def test_pattern_times_values_equals_head_outputs(family):
    sites = [f"blocks.1.attn.hook_{name}" for name in ("pattern", "v", "z")]
    for pattern, v, z in zip(
        *tiny.load(family).read(PROMPTS, sites, at=slice(None), pool="none").values(), strict=True
    ):
        values = v.repeat_interleave(4 // v.shape[1], dim=1)
        assert_close(torch.einsum("qhk,khd->qhd", pattern[..., : len(v)], values), z)


def test_queries_and_keys_give_the_pattern():
    sites = [f"blocks.1.attn.hook_{name}" for name in ("q", "k", "pattern")]
    [q], [k], [pattern] = tiny.load("gpt2").read(PROMPTS[0], sites, at=slice(None), pool="none").values()
    assert_close((torch.einsum("hd,khd->hk", q[-1], k) / 8**0.5).softmax(-1), pattern[-1])


def test_pattern_shows_an_edit_of_the_queries(lm):
    pattern = lm.read(PROMPTS, PATTERN, at=1, edits=Replace("blocks.1.attn.hook_q", 0, heads=[2]))
    assert_close(pattern[:, 2, :2], torch.full((len(PROMPTS), 2), 0.5))
    assert_close(pattern[:, :2], lm.read(PROMPTS, PATTERN, at=1)[:, :2])


@pytest.mark.parametrize("family", LAST_KEY_HEAD)
def test_key_edit_equals_plain_hook_in_generation_and_gradients(family):
    lm, site = tiny.load(family), "blocks.1.attn.hook_k"
    path, columns = LAST_KEY_HEAD[family]
    head, vector = lm.read(PROMPTS, site).shape[1] - 1, 5 * torch.randn(8, generator=torch.Generator().manual_seed(0))
    changes = [(tiny.blocks(lm.model)[1].get_submodule(path), lambda x: x[1::2, columns].add_(vector))]
    edit = Add(site, vector, at=slice(1, None, 2), heads=head)
    results, logits = lm.generate(PROMPTS, 4, edits=edit, details=True), lm.forward(PROMPTS, edits=edit).detach()
    for row, ids in enumerate(lm.encode(PROMPTS)):
        assert results[row].token_ids == tiny.generate_plain_greedy(lm.model, ids, 4, changes)
        assert_close(logits[row, : len(ids)], tiny.plain_logits(lm.model, ids, changes))

    gradients = lm.compute_gradients(PROMPTS, site, lambda scores: scores[:, 0], at=1, options=[" Paris"])
    high, low = (
        lm.score(PROMPTS, [" Paris"], edits=Add(site, step * vector, at=1, heads=head)) for step in (0.01, -0.01)
    )
    assert_close(gradients[:, head] @ vector, (high - low)[:, 0] / 0.02, tolerance=0.02)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "olmo2", "bloom"])
def test_mid_edit_reaches_both_the_mlp_and_the_skip_connection(family):
    lm = tiny.load(family)
    names = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
    sites, vectors = [f"blocks.1.hook_{name}" for name in names], 3 * torch.eye(32)[: len(PROMPTS)]
    pre, attention, mid, _, _ = lm.read(PROMPTS, sites).values()
    assert_close(mid, pre + attention)
    _, edited_attention, mid, mlp, post = lm.read(PROMPTS, sites, edits=Replace(MID, vectors, at=-1)).values()
    assert_close(edited_attention, attention)
    assert torch.equal(mid, vectors)
    assert_close(post, mid + mlp)

    actual, expected = (lm.generate(PROMPTS, 4, edits=Add(site, vectors)) for site in (MID, sites[1]))
    assert actual == expected != lm.generate(PROMPTS, 4)
    gradients = lm.compute_gradients(PROMPTS, [MID, sites[1]], lambda scores: scores[:, 0], options=[" Paris"])
    assert_close(gradients[MID], gradients[sites[1]])


@pytest.mark.parametrize(
    ("model_type", "site", "reason"),
    [
        ("gpt_neox", MID, "does not add attention to its input, and then an MLP of that sum"),
        ("deepseek_v3", "blocks.1.attn.hook_k", "no projection gives it"),
        ("mamba", PATTERN, "gives no weights"),
    ],
)
def test_absent_site_gives_its_reason(model_type, site, reason):
    with pytest.raises(ValueError, match=reason):
        kit.load(build_model(model_type), tokenizer=tiny.tokenizer()).read(PROMPTS, site)


def test_sites_follow_the_config_and_not_the_family():
    assert MID in tiny.load("gpt_neox", use_parallel_residual=False).sites
    assert PATTERN in tiny.load("falcon", attn_implementation="eager").sites


def test_pattern_edit_is_refused(lm):
    with pytest.raises(ValueError, match="can be read, but not edited"):
        lm.score(PROMPTS, [" Paris"], edits=Replace(PATTERN, 0))
    with pytest.raises(ValueError, match="can be read, but not edited"):
        lm.with_edits(Replace(PATTERN, 0))


def test_replace_takes_the_dict_that_read_returns(lm):
    sites, others = ["blocks.0.attn.hook_v", "blocks.1.attn.hook_z", MID], PROMPTS[::-1]
    values = lm.read(others, sites)
    for site, actual in lm.read(PROMPTS, sites, edits=Replace(sites, values, at=-1)).items():
        assert torch.equal(actual, values[site])
    z = lm.read(PROMPTS, sites[1], edits=Replace(sites[1], values, at=-1, heads=[[1], [2]] * 3))
    expected = lm.read(PROMPTS, sites[1])
    expected[::2, 1], expected[1::2, 2] = values[sites[1]][::2, 1], values[sites[1]][1::2, 2]
    assert_close(z, expected)
    with pytest.raises(ValueError, match="no entry for hook_embed"):
        lm.read(PROMPTS, MID, edits=Replace("hook_embed", values))
