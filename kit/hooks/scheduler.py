"""Continuous batching: finished sequences leave the batch, and waiting ones are admitted as memory allows."""

import math
from contextlib import closing

import numpy as np
import torch
from transformers import PreTrainedModel

from kit.hooks.batching import BatchPacker
from kit.hooks.decoder import BaseDecoder
from kit.hooks.generation import GenerationState
from kit.hooks.kv_cache import PreallocatedKVCache, create_prefill_cache, get_max_cache_tokens
from kit.hooks.plan import Indices
from kit.hooks.runner import Deduplicator, Runner
from kit.hooks.speculation import Drafter, SpeculativeDecoder, should_speculate

_MAX_RUNNING = 512  # more rows in a step are no faster, and their logits take memory
_RESCHEDULE_INTERVAL = 64  # decode steps between two reallocations of the cache
_MAX_RESERVED_TOKENS = 256  # new tokens budgeted at admission, since few rows reach a generous limit


class Scheduler:
    """Runs the model until every row of `state` is finished.

    Between two steps, the cache holds all but the last token of each `running` row, aligned on the right.
    A model that has no KV cache gets no decode steps: its rows are prefilled again for every token.
    A row that outgrows `max_batched_length` is prefilled again, and then runs alone.
    """

    def __init__(
        self, model: PreTrainedModel, state: GenerationState, packer: BatchPacker, max_cache_tokens: int | None = None
    ) -> None:
        self.model, self.state, self.packer, self.capabilities = model, state, packer, packer.capabilities
        self.cache_layer_count = len(self.capabilities.cache_widths)
        self.max_cache_tokens = max_cache_tokens or get_max_cache_tokens(model, sum(self.capabilities.cache_widths))
        self.prompt_keys = state.plan.compute_prefix_keys()
        self.cache: PreallocatedKVCache | None = None
        self.waiting = list(range(len(state.sequences)))
        self.running: list[int] = []
        self.drafter = Drafter()

    def run(self) -> None:
        """Alternate between scheduling and decoding until no row is left."""
        while self.running or self.waiting:
            step_count = self._schedule_batch()
            self._drop_finished_rows()
            if self.running and self.cache is not None and step_count:
                self._decode_tokens(self.cache, step_count)

    def _schedule_batch(self) -> int:
        """Preempt, admit and prefill rows. Return the number of decode steps that the cache then has space for."""
        self._preempt_rows()
        admitted = self._admit_rows()
        row_count = len(self.running) + len(admitted)
        length = max(self._get_max_length(self.running) - 1, self._get_max_length(admitted))
        remaining_steps = max(self._count_remaining_steps(self.running), self._count_remaining_steps(admitted) - 1)
        step_count = min(remaining_steps, _RESCHEDULE_INTERVAL) if self.cache_layer_count else 0
        if length <= self.capabilities.max_batched_length:
            step_count = min(step_count, self.capabilities.max_batched_length - length)
        has_cache = step_count or self.cache is not None
        if self.cache is not None:
            self.cache.resize(len(self.running), row_count, length, length + step_count)

        # Generated tokens get keys that are unique to their row, so only prompts are shared.
        keys = {row: self.prompt_keys[row] + [-1 - row] * self.state.count_new_tokens(row) for row in admitted}
        for batch in self.packer.build_batches(self.state.sequences, self.state.plan.starts, keys) if keys else ():
            prefill_cache = create_prefill_cache(self.cache_layer_count) if has_cache else None
            last_slots = np.array([path[-1] for path in batch.slots.values()])
            logits = Runner(self.model, self.state.plan).compute_logits(batch, last_slots, prefill_cache)
            if prefill_cache is not None:
                if self.cache is None:
                    self.cache = PreallocatedKVCache(prefill_cache, row_count, length, length + step_count)
                self.cache.fill_rows(len(self.running), prefill_cache, list(batch.slots.values()))
            self.running += batch.slots
            self.state.append_next_tokens(list(batch.slots), logits)
        return step_count

    def _preempt_rows(self) -> None:
        """Return the running rows that the cache cannot hold to `waiting`, and free the cache if none is left."""
        kept_count = 0
        is_at_threshold = self._get_max_length(self.running) == self.capabilities.max_batched_length + 1
        if self.running and self.cache is not None and not is_at_threshold:
            remaining_steps = min(_RESCHEDULE_INTERVAL, self._count_remaining_steps(self.running))
            kept_count = max(1, self.max_cache_tokens // (self._get_max_length(self.running) + remaining_steps))
        else:
            self.cache = None
        self.running, self.waiting = self.running[:kept_count], self.waiting + self.running[kept_count:]

    def _admit_rows(self) -> list[int]:
        """Admit waiting rows, longest first. Return `[]` while more than `max_running // 2` rows are running."""
        if not self.waiting:
            return []
        self.waiting.sort(key=lambda row: (-len(self.state.sequences[row]), self.state.sequences[row]))
        reserved_tokens = min(self.state.params.max_new_tokens, _MAX_RESERVED_TOKENS)
        tokens_per_row = self._get_max_length(self.waiting) + reserved_tokens
        if self.running:
            tokens_per_row = max(tokens_per_row, self._get_max_length(self.running) + _RESCHEDULE_INTERVAL)
        max_running = max(1, min(_MAX_RUNNING, self.packer.batch_tokens, self.max_cache_tokens // tokens_per_row))
        is_too_long = self._get_max_length(self.running + self.waiting) > self.capabilities.max_batched_length
        if is_too_long or (self.cache_layer_count and not self.capabilities.pads_cache):
            max_running = 1
        if len(self.running) > max_running // 2:
            return []
        group_count = math.ceil(len(self.waiting) / (max_running - len(self.running)))
        group_size = math.ceil(len(self.waiting) / group_count)  # even groups: a small last one would be slow
        admitted, self.waiting = self.waiting[:group_size], self.waiting[group_size:]
        return admitted

    def _decode_tokens(self, cache: PreallocatedKVCache, step_count: int) -> None:
        """Run `step_count` decode steps, or fewer if every row finishes."""
        arguments = self.model, self.state, cache, self.running, step_count
        is_speculative = should_speculate(self.model, self.state, self.running, cache.capacity)
        decoder = SpeculativeDecoder(*arguments, self.drafter) if is_speculative else Decoder(*arguments)
        with closing(decoder), decoder:
            has_steps_left = True
            while self.running and has_steps_left:
                has_steps_left = decoder.step(self.running)
                if (order := self._drop_finished_rows()) is not None:
                    decoder.select_rows(order)

    def _drop_finished_rows(self) -> Indices | None:
        """Remove finished rows from the batch. If there were any, return the old index of each remaining row."""
        unfinished = np.flatnonzero([row not in self.state.results for row in self.running])
        if len(unfinished) == len(self.running):
            return None
        order = unfinished if self.cache is None else self.cache.compact(unfinished)
        self.running = [self.running[index] for index in order]
        return order

    def _get_max_length(self, rows: list[int]) -> int:
        return max((len(self.state.sequences[row]) for row in rows), default=0)

    def _count_remaining_steps(self, rows: list[int]) -> int:
        """Return the most tokens that any of these rows may still generate."""
        return max((self.state.params.max_new_tokens - self.state.count_new_tokens(row) for row in rows), default=0)


class Decoder(BaseDecoder):
    """Decodes one token per step, with the inputs of the running `rows` kept on the device."""

    def __init__(
        self,
        model: PreTrainedModel,
        state: GenerationState,
        cache: PreallocatedKVCache,
        rows: list[int],
        step_count: int,
    ) -> None:
        super().__init__(model, state, cache, step_count)
        sequences = [state.sequences[row] for row in rows]
        positions = np.array([[len(ids) - 1] for ids in sequences])
        is_token = np.arange(cache.capacity) >= cache.get_seq_length() - positions
        self._token_ids = torch.tensor([ids[-1:] for ids in sequences]).to(self.device)  # [rows, 1]
        self._position_ids = torch.from_numpy(positions).to(self.device)  # [rows, 1]
        self._mask = torch.from_numpy(is_token).long().to(self.device)  # [rows, capacity]
        self._deduplicator = Deduplicator()
        self._prefix_ids: Indices | None = None  # [rows]; None once too few rows have equal tokens
        if self.plan.upstream_modules:
            prefixes: dict[tuple[int, ...], int] = {}
            self._prefix_ids = np.array([prefixes.setdefault(tuple(ids), len(prefixes)) for ids in sequences])

    def step(self, rows: list[int]) -> bool:
        """Append each row's next token to the state, and return whether any steps are left."""
        sequences = [self.state.sequences[row] for row in rows]
        if self._prefix_ids is not None:
            keys = np.array([ids[-1] for ids in sequences]) * len(self.state.sequences) + self._prefix_ids
            _, prefix_ids = np.unique(keys, return_inverse=True)
            self._prefix_ids = prefix_ids if self._deduplicator.select_prefixes(self, prefix_ids[:, None]) else None
        mask = self._mask[:, : self.cache.get_seq_length() + 1]
        inputs = {"input_ids": self._token_ids, "position_ids": self._position_ids, "attention_mask": mask}
        token_indices = self.plan.starts[rows] + [len(ids) - 1 for ids in sequences]
        logits = self.run_model(inputs, token_indices, self.cache)[:, -1]  # [rows, vocabulary]
        self._token_ids = self.state.append_next_tokens(rows, logits)[:, None].to(self.device)
        self._position_ids = self._position_ids + 1
        return bool(self.cache.get_seq_length() < self._end_column)

    def select_rows(self, order: Indices) -> None:
        if self._prefix_ids is not None:
            self._prefix_ids = self._prefix_ids[order]
        index = torch.from_numpy(order).to(self.device)
        self._token_ids, self._position_ids = self._token_ids[index], self._position_ids[index]
        self._mask = self._mask[index]
