"""Speculative decoding: draft tokens by n-gram lookup, and verify several of a row's tokens in one forward pass.

A small batch on a CPU is bound by reading the weights, so further tokens in a pass cost little. Tokens are still
selected one at a time from the model's own logits, so drafts change neither greedy text nor a seed's samples.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.hooks.attention import AttentionFunction
from kit.hooks.decoder import BaseDecoder
from kit.hooks.generation import GenerationState
from kit.hooks.kv_cache import PreallocatedKVCache
from kit.hooks.plan import Indices, Plan
from kit.hooks.runner import MIN_DUPLICATE_COUNT

_MAX_STEP_TOKENS = 256  # of all rows, drafts included; their logits take memory
_MAX_DRAFT_LENGTH = 15
_NGRAM_LENGTHS = (12, 4, 2, 1)
_MIN_HIT_RATE = 0.4  # the first tokens added to a pass cost most: a row's third makes it two thirds slower
# Costs, as multiples of one token's matrix products: of a forward pass, and of reading one row's cache.
_STEP_COST, _ROW_COST = 20, 0.3
_LEAD_SCALE = 10  # a row that is this many tokens ahead of the slowest is e times less likely to finish last


def is_cost_model_valid(model: PreTrainedModel) -> bool:
    """Return whether the model is on a CPU in float32, which is where the costs of drafts were measured."""
    return all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())


def should_speculate(model: PreTrainedModel, state: GenerationState, rows: list[int], cache_length: int) -> bool:
    """Return whether drafts are exact for `rows` in a cache of `cache_length` columns, and are likely to save time."""
    plan = state.plan
    return (
        plan.capabilities.verifies_drafts
        and cache_length <= plan.capabilities.max_tree_width  # no attention window is reached
        and all(resolved.edit.pure for resolved in plan.edits)  # any other must not see a rejected draft
        and 2 * len(rows) <= _get_max_step_tokens(plan)
        and len(rows) - len({tuple(state.sequences[row]) for row in rows}) < MIN_DUPLICATE_COUNT  # sharing saves more
        and is_cost_model_valid(model)
    )


class Drafter:
    """Predicts that a sequence continues as it last did after the same n-gram, and learns how often that holds."""

    def __init__(self) -> None:
        self._trial_counts: Counter[int] = Counter()  # by n-gram length
        self._hit_counts: Counter[int] = Counter()

    def draft_tokens(self, ids: list[int], min_probability: float) -> Iterator[int]:
        """Yield tokens that may follow `ids`, while the estimated probability of all of them is high enough."""
        text, probability = "".join(map(chr, ids)), 1.0
        while prediction := _predict_character(text):
            ngram_length, character = prediction
            hit_rate = (self._hit_counts[ngram_length] + 0.3) / (self._trial_counts[ngram_length] + 1)
            probability *= hit_rate
            if hit_rate < _MIN_HIT_RATE or probability < min_probability:
                return
            text += character
            yield ord(character)

    def record_last_token(self, ids: list[int]) -> None:
        """Count whether the last of `ids` would have been predicted."""
        if prediction := _predict_character("".join(map(chr, ids[:-1]))):
            ngram_length, character = prediction
            self._trial_counts[ngram_length] += 1
            self._hit_counts[ngram_length] += ord(character) == ids[-1]


class SpeculativeDecoder(BaseDecoder):
    """Advances each of `rows` by `step_count` tokens, after which their cache is aligned on the right again.

    The rows' last tokens and drafts are packed into one row of input. The model runs without a cache, and its attention
    function is wrapped so that each token is written to, and attends to, its own row of `cache`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        state: GenerationState,
        cache: PreallocatedKVCache,
        rows: list[int],
        step_count: int,
        drafter: Drafter,
    ) -> None:
        super().__init__(model, state, cache, step_count)
        self.drafter = drafter
        positions = np.array([len(state.sequences[row]) - 1 for row in rows])
        self._first_columns = cache.get_seq_length() - positions  # [rows]
        cache.zero_unwritten_columns()

    def step(self, rows: list[int]) -> bool:
        """Append at least one token to each row that has columns left, and return whether any still has."""
        columns = self._get_columns(rows)
        blocks = self._draft_blocks(rows, self._end_column - columns)
        block_lengths = np.array(list(map(len, blocks)))
        first_slots = block_lengths.cumsum() - block_lengths
        row_indices = np.arange(len(rows)).repeat(block_lengths)  # by slot
        depths = np.arange(len(row_indices)) - first_slots[row_indices]  # by slot: its index in its block
        positions = (columns - self._first_columns)[row_indices] + depths
        inputs = {
            "input_ids": torch.tensor([list(itertools.chain(*blocks))]),
            "position_ids": torch.from_numpy(positions)[None],
            "attention_mask": torch.ones(1, 1, len(depths), len(depths), dtype=torch.bool),  # the wrapper's replaces it
        }
        self.cache.set_length(int((columns + block_lengths).max()))
        attention = _PackedAttention(self.cache, row_indices, depths, self._first_columns, columns)
        self._attention_wrappers = [attention]
        logits = self.run_model(inputs, self.plan.starts[rows][row_indices] + positions)[0]  # [slots, vocabulary]

        verified = np.flatnonzero(block_lengths).tolist()  # the indices of the rows whose drafts have held so far
        for depth in range(block_lengths.max()):
            if verified:
                self.state.append_next_tokens([rows[i] for i in verified], logits[first_slots[verified] + depth])
            for index in verified:
                self.drafter.record_last_token(self.state.sequences[rows[index]])
            verified = [
                index
                for index in verified
                if rows[index] not in self.state.results
                and blocks[index][depth + 1 : depth + 2] == self.state.sequences[rows[index]][-1:]
            ]
        is_running = np.array([row not in self.state.results for row in rows])
        return bool((self._get_columns(rows)[is_running] < self._end_column).any())

    def select_rows(self, order: Indices) -> None:
        self._first_columns = self._first_columns[order]

    def _get_columns(self, rows: list[int]) -> Indices:
        """Return the column of each row's last token, which is not yet in the cache."""
        return self._first_columns + [len(self.state.sequences[row]) - 1 for row in rows]

    def _draft_blocks(self, rows: list[int], free_columns: Indices) -> list[list[int]]:
        """Return each row's last token followed by its draft, or no token if it has no column left.

        An accepted token saves a forward pass only in the row that finishes last, so the slowest rows draft most.
        """
        remaining = [self.state.params.max_new_tokens - self.state.count_new_tokens(row) for row in rows]
        limits = np.minimum(free_columns, remaining)
        weights = np.exp((limits - limits.max()) / _LEAD_SCALE)
        min_probabilities = 1 / (1 + _ROW_COST + _STEP_COST * weights / weights.sum())
        max_length = min(1 + _MAX_DRAFT_LENGTH, _get_max_step_tokens(self.plan) // len(rows))
        blocks = []
        for row, limit, min_probability in zip(rows, limits.clip(max=max_length), min_probabilities, strict=True):
            ids = self.state.sequences[row]
            tokens = itertools.chain(ids[-1:], self.drafter.draft_tokens(ids, min_probability))
            blocks.append(list(itertools.islice(tokens, limit)))
        return blocks


class _PackedAttention:
    """The attention of one forward pass, in which slot i is token `depths[i]` of the block of row `row_indices[i]`."""

    def __init__(
        self,
        cache: PreallocatedKVCache,
        row_indices: Indices,
        depths: Indices,
        first_columns: Indices,
        block_columns: Indices,
    ) -> None:
        self.layers = iter(cache.layers)
        self.row_indices, self.depths = torch.from_numpy(row_indices), torch.from_numpy(depths)
        self.columns = torch.from_numpy(block_columns[row_indices] + depths)
        depth_count = int(depths.max()) + 1
        self.slots = torch.zeros(len(first_columns), depth_count, dtype=torch.long)  # [rows, depth]; padding is 0
        self.slots[self.row_indices, self.depths] = torch.arange(len(depths))
        key_columns = np.arange(cache.get_seq_length())
        query_columns = block_columns[:, None] + np.arange(depth_count)
        is_visible = (first_columns[:, None, None] <= key_columns) & (key_columns <= query_columns[..., None])
        bias = torch.from_numpy(np.where(is_visible, 0, -np.inf)).float()[:, None]  # [rows, 1, depth, keys]
        self.get_bias = functools.cache(lambda group_size: bias.repeat(1, 1, group_size, 1))
        self.is_padded = len(depths) < self.slots.numel()

    def __call__(
        self,
        attend: AttentionFunction,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        **options: object,
    ) -> tuple[Tensor, None]:
        layer = next(self.layers)
        layer.keys[self.row_indices, :, self.columns] = key[0].transpose(0, 1)
        layer.values[self.row_indices, :, self.columns] = value[0].transpose(0, 1)
        # The heads that share a key head become further queries of it, so that the cache is read once and not copied.
        group_size = query.shape[1] // key.shape[1]
        queries = query[0][:, self.slots] if self.is_padded else query[0].unflatten(1, self.slots.shape)
        queries = queries.transpose(0, 1).reshape(len(self.slots), key.shape[1], -1, query.shape[3])
        outputs, _ = attend(None, queries, layer.keys, layer.values, self.get_bias(group_size), **options)
        outputs = outputs.unflatten(1, (group_size, -1)).permute(0, 2, 3, 1, 4)  # [rows, depth, heads, group, d]
        outputs = outputs[self.row_indices, self.depths] if self.is_padded else outputs
        return outputs.reshape(1, query.shape[2], query.shape[1], -1).contiguous(), None


def _get_max_step_tokens(plan: Plan) -> int:
    return min(_MAX_STEP_TOKENS, plan.capabilities.max_tree_width)


def _predict_character(text: str) -> tuple[int, str] | None:
    """Return the length of the longest suffix that occurs earlier in `text`, and the character after it there."""
    for length in _NGRAM_LENGTHS:
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return length, text[start + length]
    return None
