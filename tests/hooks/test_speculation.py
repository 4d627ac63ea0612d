"""Drafts save forward passes, and change no token."""

import numpy as np
import pytest
import torch

from kit.hooks import Add, Apply, scheduler, speculation
from tests import tiny
from tests.tiny import PROMPTS

SITE = "blocks.1.hook_resid_post"


def generate_ids(lm, prompts, token_count, **options):
    return [result.token_ids for result in lm.generate(prompts, token_count, details=True, **options)]


def count_passes(lm, monkeypatch):
    """Return a list that gains the number of tokens in each later forward pass."""
    assert lm.capabilities.causal  # runs the self-check
    return tiny.record_token_counts(lm, lm.model.get_input_embeddings(), monkeypatch)


def use_noisy_oracle(monkeypatch, sequences, seed):
    """Draft the true continuations, with a wrong token now and then, so that blocks fail at every depth."""
    rng = np.random.default_rng(seed)

    def draft_tokens(self, ids, min_probability):
        sequence = next(sequence for sequence in sequences if sequence[: len(ids)] == ids)
        for token_id in [*sequence[len(ids) : len(ids) + rng.integers(9)], 7]:
            yield token_id if rng.random() < 0.8 else 5

    monkeypatch.setattr(speculation.Drafter, "draft_tokens", draft_tokens)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "mistral"])
def test_greedy_tokens_equal_plain_transformers(family, monkeypatch):
    lm = tiny.load(family)
    assert lm.capabilities.verifies_drafts
    prompts = lm.encode(PROMPTS[:4])
    expected = [tiny.generate_plain_greedy(lm.model, ids, 20) for ids in prompts]
    use_noisy_oracle(monkeypatch, [ids + new_ids for ids, new_ids in zip(prompts, expected, strict=True)], seed=0)
    pass_sizes = count_passes(lm, monkeypatch)
    assert generate_ids(lm, prompts, 20) == expected
    assert len(pass_sizes) < 16


@pytest.mark.parametrize("seed", range(6))
def test_samples_are_unchanged_under_edits_stops_and_preemption(seed, monkeypatch):
    lm, rng = tiny.load("llama"), np.random.default_rng(seed)
    prompts = [[0, *rng.integers(2, 300, rng.integers(1, 20)).tolist()] for _ in range(7)]
    vectors = torch.from_numpy(rng.normal(size=(7, 32))).float()
    options = {
        "edits": [Add(SITE, vectors, at=slice(-1, None)), Add("blocks.0.attn.hook_z", 2, at=slice(22, 25), heads=[1])],
        "stop": [lambda text, length=length: len(text) > length for length in rng.integers(1, 90, 7)],
        "temperature": 1.0,
        "seed": seed,
    }
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "should_speculate", lambda *_: False)
        expected = generate_ids(lm, prompts, 40, **options)
    use_noisy_oracle(monkeypatch, [ids + new_ids for ids, new_ids in zip(prompts, expected, strict=True)], seed)
    monkeypatch.setattr(scheduler, "get_max_cache_tokens", lambda *_: 10**6 if seed % 2 else 150)
    monkeypatch.setattr(scheduler, "_RESCHEDULE_INTERVAL", 7)
    monkeypatch.setattr(scheduler, "_MAX_RESERVED_TOKENS", 4)
    assert generate_ids(lm, prompts, 40, **options) == expected


def test_repetitive_text_takes_few_passes(monkeypatch):
    lm = tiny.load("llama")
    edit = Add(SITE, 100 * torch.randn(32, generator=torch.Generator().manual_seed(0)))
    pass_sizes = count_passes(lm, monkeypatch)
    [token_ids] = generate_ids(lm, ["Hi"], 100, edits=[edit])
    assert len(token_ids) == 100
    assert len(pass_sizes) < 25


def test_drafter_continues_longest_match_and_stops_after_misses():
    drafter, ids = speculation.Drafter(), [1, 2, 3, 4, 5, 9, 4, 6, 1, 2, 3, 4]
    drafter.record_last_token([*ids, 5])
    assert list(drafter.draft_tokens(ids, min_probability=0.3)) == [5, 9]
    for _ in range(10):
        drafter.record_last_token([*ids, 8])
    assert list(drafter.draft_tokens(ids, min_probability=0.05)) == []


def test_user_function_sees_each_token_once(monkeypatch):
    lm, token_counts = tiny.load("llama"), []
    edit = Add(SITE, 100 * torch.randn(32, generator=torch.Generator().manual_seed(0)))
    recorder = Apply(SITE, lambda x: token_counts.append(len(x)) or x, at=slice(-1, None))
    lm.generate(["Hi"], 30, edits=[edit, recorder])
    assert token_counts == [1] * 30


@pytest.mark.parametrize("family", ["bloom", "gpt_neo", "mistral_short_window"])
def test_drafts_are_disabled_without_sdpa_or_with_short_window(family):
    assert not tiny.load(family).capabilities.verifies_drafts


def test_self_check_disables_drafts_if_model_bypasses_attention_wrapper(monkeypatch):
    monkeypatch.setattr(speculation._PackedAttention, "__call__", lambda _, attend, *args, **kw: attend(*args, **kw))
    capabilities = tiny.load("llama").capabilities
    assert (capabilities.pads_cache, capabilities.verifies_drafts) == (True, False)
