"""Admission, preemption and early finishes do not change any row's result."""

import gc
import itertools
import weakref

import pytest
import torch

from kit.hooks import Add, scheduler
from tests import tiny
from tests.tiny import PROMPTS, assert_close

SITE = "blocks.1.hook_resid_post"


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral_short_window", "bloom"])
@pytest.mark.parametrize(("tokens", "cached"), [(1, True), (90, True), (150, True), (90, False)])
def test_generate_is_independent_of_cache_budget(family, tokens, cached, monkeypatch):
    lm, prompts = tiny.load(family), PROMPTS * 2
    edits = [Add(SITE, torch.randn(len(prompts), 32, generator=torch.Generator().manual_seed(0)), at=slice(-2, None))]
    stops = [lambda text, length=length: len(text) > length for length in (1, 90, 4, 30, 2, 90, 9, 90, 1, 15, 90, 3)]
    options = {"edits": edits, "temperature": 1.0, "stop": stops, "details": True}
    expected = [result.token_ids for result in lm.generate(prompts, 30, **options)]

    monkeypatch.setattr(scheduler, "get_max_cache_tokens", lambda *_: tokens)
    monkeypatch.setattr(scheduler, "_RESCHEDULE_INTERVAL", 4)
    monkeypatch.setattr(scheduler, "_MAX_RESERVED_TOKENS", 4)
    if not cached:
        tiny.disable_kv_cache(lm)
    assert [result.token_ids for result in lm.generate(prompts, 30, **options)] == expected


def test_scheduler_admits_and_preempts_within_cache_budget(monkeypatch):
    monkeypatch.setattr(scheduler, "get_max_cache_tokens", lambda *_: 100)
    monkeypatch.setattr(scheduler, "_RESCHEDULE_INTERVAL", 4)
    monkeypatch.setattr(scheduler, "_MAX_RESERVED_TOKENS", 4)
    schedule_batch, groups = scheduler.Scheduler._schedule_batch, []

    def record_batch(self):
        step_count = schedule_batch(self)
        if self.cache is not None:
            rows, _, length, _ = self.cache.layers[0].buffers[0].shape
            groups.append((set(self.running), rows * length))
        return step_count

    monkeypatch.setattr(scheduler.Scheduler, "_schedule_batch", record_batch)
    stops = [None, None, None] + [lambda text: True] * 9
    tiny.load("llama").generate([[5, 6, 7 + i] for i in range(12)] + [[9]] * 12, 50, stop=stops * 2)
    assert max(size for _, size in groups) <= 100
    running_sets = [rows for rows, _ in groups]
    assert any(before & after and after - before for before, after in itertools.pairwise(running_sets)), (
        "no row joined running ones"
    )
    assert any(
        row not in running_sets[i + 1] and row in set().union(*running_sets[i + 2 :])
        for i in range(len(running_sets) - 2)
        for row in running_sets[i]
    )


def test_scheduler_frees_cache_before_allocating_next(lm, monkeypatch):
    assert lm.capabilities.pads_cache  # the self-check allocates a cache too
    live_caches, live_counts = weakref.WeakSet(), []

    class RecordedCache(scheduler.PreallocatedKVCache):
        def __init__(self, *args):
            live_counts.append(len(live_caches))
            live_caches.add(self)
            super().__init__(*args)

    monkeypatch.setattr(scheduler, "PreallocatedKVCache", RecordedCache)
    monkeypatch.setattr(scheduler, "_MAX_RUNNING", 20)
    gc.disable()  # a reference cycle would hold the buffers until the next collection
    try:
        lm.generate(["Hi"] * 60, 3, edits=[Add(SITE, 1)])
    finally:
        gc.enable()
    assert live_counts == [0, 0, 0]


def test_generate_with_per_row_seed_is_batch_invariant(lm):
    finished = {}
    batched = lm.generate(PROMPTS, 70, temperature=1.0, seed=[5, 6, 7, 8, 9, 6], each=finished.__setitem__)
    assert lm.generate(PROMPTS[3:4], 70, temperature=1.0, seed=[8]) == batched[3:4]
    assert batched[1] == batched[5]
    assert [finished[row].text for row in range(6)] == batched
    with pytest.raises(ValueError, match="1 entries for 6 prompts"):
        lm.generate(PROMPTS, 2, temperature=1.0, seed=[1])


def test_score_gradients_equal_unbatched_gradients(lm):
    weight, options = lm.model.get_input_embeddings().weight, [" Paris", " Rome or Oslo"]
    [packed] = torch.autograd.grad(lm.score(PROMPTS, options, gradients=True).sum(), weight)
    total = 0
    for prompt in PROMPTS:
        for option in options:
            ids, start = lm.tokenizer.encode(prompt + option), len(lm.tokenizer.encode(prompt))
            logprobs = lm.model(torch.tensor([ids])).logits[0].log_softmax(-1)
            total += sum(logprobs[i - 1, ids[i]] for i in range(start, len(ids)))
    assert_close(packed, torch.autograd.grad(total, weight)[0])
