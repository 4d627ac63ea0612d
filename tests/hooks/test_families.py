"""Every optimisation against plain transformers, one prompt at a time, on every family."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit.hooks import Add, Span
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

SITE = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def lm(request):
    return tiny.load(request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_self_check_keeps_every_optimisation_and_site(family, dtype):
    lm = kit.load(tiny.build(family), tokenizer=tiny.tokenizer(), dtype=dtype)
    disabled = {name for name, value in vars(lm.capabilities).items() if not value} - {
        "bidirectional",
        "verifies_drafts",
    }
    expected = {"falcon_alibi": {"max_tree_width"}, "bloom": {"max_tree_width", "takes_position_ids", "skips_tokens"}}
    assert disabled == expected.get(family, set())
    absent = {"hook_resid_mid"} if family in ("gpt_neox", "falcon", "falcon_new", "phi") else set()  # parallel blocks
    if family.startswith("falcon") and "blocks.1.attn.hook_pattern" not in lm.sites:
        absent.add("attn.hook_pattern")  # in transformers 5.23, it calls torch's sdpa itself
    assert len(lm.sites) == (11 - len(absent)) * lm.n_layers + 2
    assert not {f"blocks.1.{name}" for name in absent}.intersection(lm.sites)


def test_read_equals_hidden_states(lm):
    sites = [f"blocks.{i}.hook_resid_pre" for i in range(3)] + ["unembed.hook_in"]
    actual = lm.read(PROMPTS, sites, at=NAMES)
    for row, (ids, [position]) in enumerate(zip(lm.encode(PROMPTS), lm.positions(PROMPTS, NAMES), strict=True)):
        states = lm.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        for site, state in zip(sites, states, strict=True):
            assert_close(actual[site][row], state[0, position].detach())


def test_read_of_one_site_equals_full_pass(lm):
    activations = lm.read(PROMPTS, lm.sites, at=NAMES)
    for site in lm.sites:
        assert_close(lm.read(PROMPTS, site, at=NAMES), activations[site])


def test_branch_sites_sum_to_block_output(lm):
    x = lm.read(PROMPTS, lm.sites)
    summands = [x[f"blocks.1.hook_{name}"] for name in ("resid_pre", "attn_out", "mlp_out")]
    assert_close(sum(summands), x[SITE])
    assert x["blocks.1.attn.hook_z"].shape[:2] == (len(PROMPTS), 4)
    assert x["blocks.1.mlp.hook_post"].shape[1] in (48, 128)
    assert all(value.dtype == torch.float32 and not value.requires_grad for value in x.values())


def test_add_changes_scores_at_every_site(lm):
    clean, x = lm.score(PROMPTS, [" Paris"]), lm.read(PROMPTS, lm.sites)
    for site in (site for site in lm.sites if not site.startswith(("blocks.0", "blocks.2")) and "pattern" not in site):
        noise = torch.randn(x[site].shape[1:], generator=torch.Generator().manual_seed(0))
        assert_close(lm.score(PROMPTS, [" Paris"], edits=[Add(site, 0 * noise)]), clean)
        assert (
            lm.score(PROMPTS, [" Paris"], edits=[Add(site, 3 * noise, at=slice(1, None))]) - clean
        ).abs().max() > 0.01, site


def test_score_equals_one_pass_per_option(lm):
    options = [" Paris", " Rome or Oslo", " Rome", "!"]
    expected = torch.zeros(len(PROMPTS), len(options))
    for row, prompt in enumerate(PROMPTS):
        for column, option in enumerate(options):
            ids, start = lm.tokenizer.encode(prompt + option), len(lm.tokenizer.encode(prompt))
            logprobs = tiny.plain_logits(lm.model, ids).log_softmax(-1)
            expected[row, column] = sum(logprobs[i - 1, ids[i]] for i in range(start, len(ids)))
    assert_close(lm.score(PROMPTS, options), expected)


@pytest.mark.parametrize("cached", [True, False])
def test_edited_generation_equals_uncached_single_rows(lm, cached):
    lm = lm.with_edits([])
    if not cached:
        tiny.disable_kv_cache(lm)
    vectors = 3 * torch.randn(len(PROMPTS), 32, generator=torch.Generator().manual_seed(0))
    at = [Span(name, window=(1, 1)) for name in NAMES]
    edits = [Add(SITE, vectors, at=at), Add(SITE, vectors[0] / 2, at=slice(-1, None))]
    results = lm.generate(PROMPTS, 8, edits=edits, details=True)
    for row, (ids, positions) in enumerate(zip(lm.encode(PROMPTS), lm.positions(PROMPTS, at), strict=True)):

        def apply_edits(x, row=row, positions=positions, prompt_length=len(ids)):  # noqa: B008
            x[positions] += vectors[row]
            x[prompt_length - 1 :] += vectors[0] / 2

        assert results[row].token_ids == tiny.generate_plain_greedy(
            lm.model, ids, 8, [(tiny.blocks(lm.model)[1], apply_edits)]
        )


def test_generate_with_early_stops_equals_single_rows(lm):
    def should_stop(text):
        return sum(map(ord, text)) % 5 == 0

    batched = lm.generate(PROMPTS, 12, stop=should_stop, details=True)
    assert batched == [lm.generate([prompt], 12, stop=should_stop, details=True)[0] for prompt in PROMPTS]


def test_forward_equals_plain_logits(lm):
    logits = lm.forward(PROMPTS).detach()
    for row, ids in enumerate(lm.encode(PROMPTS)):
        assert_close(logits[row, : len(ids)], tiny.plain_logits(lm.model, ids))


def test_generate_with_recurrent_model_equals_plain_greedy():
    lm = tiny.load("mamba", state_size=4)
    results = lm.generate(PROMPTS[:3], 3, details=True)
    assert [result.token_ids for result in results] == [
        tiny.generate_plain_greedy(lm.model, ids, 3) for ids in lm.encode(PROMPTS[:3])
    ]


GPT2 = tiny.load("gpt2")


@given(
    rows=st.lists(
        st.tuples(st.lists(st.integers(2, 4), min_size=1, max_size=7), st.integers(0, 2)), min_size=1, max_size=12
    ),
    batch_tokens=st.sampled_from([1, 9, 20, 2048]),
)
def test_read_of_any_prefix_tree_equals_single_rows(rows, batch_tokens):
    lm = GPT2.with_edits([])
    lm.batch_tokens = batch_tokens
    prompts, vectors = [ids for ids, _ in rows], torch.eye(32)[[variant for _, variant in rows]]
    at = [len(ids) // 2 for ids in prompts]
    actual = lm.read(prompts, SITE, at=slice(None), pool="none", edits=[Add("hook_embed", vectors, at=at)])
    for row, ids in enumerate(prompts):
        [expected] = lm.read(
            [ids], SITE, at=slice(None), pool="none", edits=[Add("hook_embed", vectors[row], at=at[row])]
        )
        assert_close(actual[row], expected)


@pytest.mark.parametrize("site", ["hook_embed", "blocks.1.attn.hook_z", "blocks.1.hook_resid_post", "unembed.hook_in"])
def test_deduplication_upstream_of_edit_preserves_results(lm, site, monkeypatch):
    prompts = PROMPTS[:2] * 20
    x = lm.read(prompts[:1], site)[0]
    vectors = x.std() * torch.randn(len(prompts), *x.shape, generator=torch.Generator().manual_seed(0))
    vectors[20:] *= 0.01  # so that these rows also generate alike

    def score_and_generate(rows):
        edits = [Add(site, vectors[rows], at=slice(1, None))]
        return lm.score(prompts[rows], [" Paris"], edits=edits), lm.generate(prompts[rows], 3, edits=edits)

    token_counts = tiny.record_token_counts(lm, tiny.blocks(lm.model)[0].mlp, monkeypatch)
    scores, texts = score_and_generate(slice(None))
    if lm.capabilities.skips_tokens and site != "hook_embed":
        assert max(token_counts) < len(prompts)
    for row in (0, 1, 18, 39):
        score, [text] = score_and_generate(slice(row, row + 1))
        assert_close(scores[row], score[0])
        assert texts[row] == text
