"""`compute_patching_effects`, against one unbatched call for each patch."""

import numpy as np
import pytest
import torch

from kit.hooks import Add, Replace, RowError, compute_patching_effects
from tests import tiny

CLEAN = [[0, 40, 41, 42, 43, 44], [0, 50, 51, 52]]
CORRUPTED = [[0, 40, 90, 42, 43, 44], [0, 91, 51, 93]]
OPTIONS = [[[200], [201]], [[202, 203], [204]]]
HEAD_SITES = ["blocks.0.attn.hook_v", "blocks.1.attn.hook_q", "blocks.1.attn.hook_k", "blocks.2.attn.hook_z"]
STREAM_SITES = [
    *("hook_embed", "blocks.0.hook_attn_out", "blocks.0.mlp.hook_post", "blocks.1.hook_resid_mid"),
    *("blocks.1.hook_mlp_out", "blocks.2.hook_resid_pre"),
]


def compute_single_effect(lm, cell, fraction=1.0):
    """Return the effect of applying `fraction` of one patch, from calls that have one row and share nothing."""
    lm = lm.with_edits([])
    lm.batch_tokens = 1
    clean, corrupted, head = CLEAN[cell["pair"]], CORRUPTED[cell["pair"]], cell.get("head")
    at = slice(len(clean)) if cell["position"] is None else cell["position"]

    def compute_margin(prompt, edits=()):
        [[first, second]] = lm.score([prompt], [OPTIONS[cell["pair"]]], edits=edits).tolist()
        return first - second

    source, target = (lm.read([prompt], cell["site"], at, pool="none")[0] for prompt in (clean, corrupted))
    value = torch.lerp(target, source, fraction)
    if head is not None:
        value = torch.where(torch.arange(value.shape[1])[:, None] == head, value, target)
    baseline = compute_margin(corrupted)
    return (compute_margin(corrupted, Replace(cell["site"], [value], at=at)) - baseline) / (
        compute_margin(clean) - baseline
    )


@pytest.mark.parametrize(
    ("sites", "by"), [(STREAM_SITES + HEAD_SITES[:3], None), (HEAD_SITES, "position"), (HEAD_SITES[3:], "head")]
)
def test_exact_effects_equal_single_patches(lm, sites, by):
    table = compute_patching_effects(lm, CLEAN, CORRUPTED, OPTIONS, sites, by=by)
    assert list(table.site.unique()) == sites
    sample = table.sample(min(len(table), 20), random_state=0)
    expected = [compute_single_effect(lm, cell) for cell in sample.to_dict("records")]
    np.testing.assert_allclose(sample.effect, expected, atol=1e-4)


def test_attribution_equals_the_derivative_of_a_partial_patch(lm):
    table = compute_patching_effects(lm, CLEAN, CORRUPTED, OPTIONS, STREAM_SITES + HEAD_SITES, "attribution")
    sample = table[table.effect != 0].groupby("site").sample(2, random_state=0)
    expected = [
        (compute_single_effect(lm, cell, 0.01) - compute_single_effect(lm, cell, -0.01)) / 0.02
        for cell in sample.to_dict("records")
    ]
    np.testing.assert_allclose(sample.effect, expected, rtol=0.01, atol=2e-3)
    assert all(weight.grad is None for weight in lm.model.parameters())


def test_one_pair_has_a_row_for_each_site_and_position(lm):
    lm = lm.with_edits(Add("blocks.1.hook_resid_post", torch.arange(32.0) / 32, at="year"))
    prompts, sites = ("In what year was Paris", "In what year was Rome"), ["hook_embed", "unembed.hook_in"]
    table = compute_patching_effects(lm, *prompts, [" Anna", " born"], sites)
    tokens = list(lm.tokens(prompts[1]).token)
    assert list(table) == ["site", "position", "token", "effect"]
    assert list(table.token) == tokens * 2
    grid = table.pivot(index="site", columns="position", values="effect")
    np.testing.assert_allclose(grid, [[0] * (len(tokens) - 1) + [1]] * 2, atol=1e-4)


def test_at_limits_the_patched_positions(lm):
    table = compute_patching_effects(lm, CLEAN, CORRUPTED, OPTIONS, HEAD_SITES[1], at=-1)
    assert list(zip(table.pair, table["head"], strict=True)) == [(pair, head) for pair in (0, 1) for head in range(4)]
    expected = [compute_single_effect(lm, cell | {"position": -1}) for cell in table.to_dict("records")]
    np.testing.assert_allclose(table.effect, expected, atol=1e-4)


def test_blocks_below_each_patch_run_once(lm, monkeypatch):
    mlps = [block.mlp for block in tiny.blocks(lm.model)]
    first_counts, last_counts = (tiny.record_token_counts(lm, mlp, monkeypatch) for mlp in mlps[::2])
    sites = ["blocks.1.hook_resid_pre", "blocks.2.hook_resid_pre"]
    compute_patching_effects(lm, CLEAN[:1], CORRUPTED[:1], OPTIONS[:1], sites)
    assert first_counts[-1] <= len(CORRUPTED[0]) + 1  # and one slot of padding
    assert last_counts[-1] == 2 * 4  # the last token of each patch from the first differing position on


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"corrupted": [CORRUPTED[0], [0, 91]]}, RowError, "Row 1: the clean prompt has 4 tokens and .* has 2"),
        ({"corrupted": [CORRUPTED[0], CLEAN[1]]}, RowError, "Row 1: .* cannot scale an effect"),
        ({"corrupted": [CORRUPTED[0], [0, 1, 2, 999]]}, RowError, "Row 1: .* token id"),
        ({"corrupted": CORRUPTED[:1]}, ValueError, "`clean` has 2 prompts and `corrupted` has 1"),
        ({"options": [" Paris", " Rome", " Anna"]}, RowError, "must be two continuations"),
        ({"at": [0, None]}, RowError, "Row 1: `at` selects no token"),
        ({"method": "linear"}, ValueError, "choose from exact, attribution"),
        ({"by": "head"}, ValueError, "needs sites with heads.*hook_embed"),
        ({"sites": []}, ValueError, "`sites` is empty"),
        ({"sites": "blocks.1.attn.hook_pattern"}, ValueError, "can be read, but not edited"),
    ],
)
def test_invalid_arguments_are_refused(arguments, error, message):
    defaults = {"clean": CLEAN, "corrupted": CORRUPTED, "options": OPTIONS, "sites": "hook_embed"}
    with pytest.raises(error, match=message):
        compute_patching_effects(tiny.load("gpt2"), **defaults | arguments)
