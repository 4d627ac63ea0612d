"""Lay token sequences out as batches, so that each shared prefix is computed once.

Sorted sequences form a prefix tree. A *pack* is a subtree written out as one row of a batch, with position ids that
give each token its depth, and a mask that lets it attend only to its ancestors. A pack of one sequence is an ordinary
padded row, which is all that a model receives if trees would not be exact. If padding would not be exact either, each
sequence is a batch of its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.plan import Indices, Plan
from kit.hooks.tokens import count_common_prefix

_MAX_PADDING_FRACTION = 0.15  # a row that would need more padding starts a new batch...
_MIN_BATCH_FRACTION = 0.25  # ...once the current batch has this much of `batch_tokens`, which saturates the processor


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass. A *slot* is an index into the flattened [rows, width] grid."""

    inputs: dict[str, torch.Tensor]  # the model's keyword arguments; a tree's attention_mask is [rows, 1, width, width]
    token_indices: Indices  # by slot; -1 is padding
    slots: dict[int, Indices]  # by sequence: the slot of each of its tokens

    def compute_prefix_ids(self, keys: list[int]) -> Indices:
        """Return ids [rows, width] that are equal where the same key follows the same keys. `keys` is by slot."""
        node_ids: dict[tuple[int, int], int] = {}  # by (the parent's id, the key)
        prefix_ids = [-1] * len(keys)
        for path in self.slots.values():
            parent_id = -1
            for slot in path.tolist():
                if prefix_ids[slot] < 0:
                    prefix_ids[slot] = node_ids.setdefault((parent_id, keys[slot]), len(node_ids))
                parent_id = prefix_ids[slot]
        return np.reshape(prefix_ids, self.inputs["input_ids"].shape)


@dataclass
class _Pack:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_indices: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # by sequence: the columns of its tokens

    def add_sequence(self, sequence: int, ids: list[int], start: int, prefix_length: int = 0) -> None:
        """Append a sequence whose first token index is `start`, reusing a prefix of the one that was added last."""
        prefix_columns = next(reversed(self.paths.values()), [])[:prefix_length]
        self.paths[sequence] = [*prefix_columns, *range(len(self.ids), len(self.ids) + len(ids) - prefix_length)]
        self.ids += ids[prefix_length:]
        self.positions += range(prefix_length, len(ids))
        self.token_indices += range(start + prefix_length, start + len(ids))


@dataclass(frozen=True)
class BatchPacker:
    """Packs sequences into batches of at most `batch_tokens` slots, as far as the model's `capabilities` allow."""

    batch_tokens: int
    capabilities: ModelCapabilities
    d_model: int

    def build_batches(
        self, sequences: Sequence[list[int]], starts: Indices, prefix_keys: dict[int, list[int]]
    ) -> Iterator[Batch]:
        """Batch the sequences that have `prefix_keys`, each as far as its keys go."""
        batchable = {sequence: keys for sequence, keys in prefix_keys.items() if self.capabilities.can_batch(len(keys))}
        for sequence, keys in prefix_keys.items():
            if sequence not in batchable:
                pack = _Pack()
                pack.add_sequence(sequence, sequences[sequence][: len(keys)], starts[sequence])
                yield _assemble_batch([pack])
        if not (packs := sorted(self._build_packs(sequences, starts, batchable), key=lambda pack: -len(pack.ids))):
            return
        token_count = sum(len(pack.ids) for pack in packs)
        target_tokens = token_count / math.ceil(token_count / self.batch_tokens)  # a small last batch would be slow
        group, group_tokens = packs[:1], len(packs[0].ids)
        for pack in packs[1:]:
            width = len(group[0].ids)
            is_too_large = width * (len(group) + 1) > self.batch_tokens
            is_too_wide = len(pack.paths) > 1 and width > self.capabilities.max_tree_width
            is_short = len(pack.ids) < (1 - _MAX_PADDING_FRACTION) * width
            is_saturated = width * len(group) >= _MIN_BATCH_FRACTION * self.batch_tokens
            if group_tokens >= target_tokens or is_too_large or is_too_wide or (is_short and is_saturated):
                yield _assemble_batch(group)
                group, group_tokens = [], 0
            group.append(pack)
            group_tokens += len(pack.ids)
        yield _assemble_batch(group)

    def _build_packs(
        self, sequences: Sequence[list[int]], starts: Indices, prefix_keys: dict[int, list[int]]
    ) -> list[_Pack]:
        packs: list[_Pack] = []
        previous_keys: list[int] = []
        for sequence, keys in sorted(prefix_keys.items(), key=lambda item: item[1]):
            prefix_length = count_common_prefix(previous_keys, keys)
            # A new pack repeats the prefix, and a wider one costs every token more attention. The two costs balance
            # at about this width.
            best_width = prefix_length + math.sqrt(3 * self.d_model * max(prefix_length, 4))
            max_width = min(best_width, self.capabilities.max_tree_width, self.batch_tokens)
            if not packs or len(packs[-1].ids) + len(keys) - prefix_length > max_width:
                packs.append(_Pack())
                prefix_length = 0
            packs[-1].add_sequence(sequence, sequences[sequence][: len(keys)], starts[sequence], prefix_length)
            previous_keys = keys
        return packs


def build_padded_batch(plan: Plan, sequences: Sequence[int]) -> Batch:
    """Return a batch with one of these sequences in each row, in order, padded on the right."""
    packs = [_Pack() for _ in sequences]
    for pack, sequence in zip(packs, sequences, strict=True):
        pack.add_sequence(sequence, plan.sequences[sequence], plan.starts[sequence])
    return _assemble_batch(packs)


def bucket_by_length(sequences: Sequence[list[int]], batch_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of `sequences` in groups of similar length, with at most `batch_tokens` tokens once padded."""
    remaining = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while remaining:
        row_count = max(1, batch_tokens // len(sequences[remaining[0]]))
        yield remaining[:row_count]
        del remaining[:row_count]


def _assemble_batch(packs: list[_Pack]) -> Batch:
    width = max(len(pack.ids) for pack in packs)
    ids, positions = np.zeros((2, len(packs), width), np.int64)
    token_indices = np.full((len(packs), width), -1)
    columns = np.arange(width)
    last_descendants = np.tile(columns, (len(packs), 1))  # [rows, width]
    slots = {}
    for row, pack in enumerate(packs):
        filled = np.s_[row, : len(pack.ids)]
        ids[filled], positions[filled], token_indices[filled] = pack.ids, pack.positions, pack.token_indices
        for sequence, path in pack.paths.items():
            last_descendants[row, path] = np.maximum(last_descendants[row, path], path[-1])
            slots[sequence] = row * width + np.array(path)
    mask: np.ndarray = (token_indices >= 0).astype(np.int64)
    if len(slots) > len(packs):  # a tree is written depth first, so a token's descendants directly follow it
        queries = columns[:, None]
        mask = ((columns <= queries) & (queries <= last_descendants[:, None]))[:, None]  # [rows, 1, queries, keys]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
    return Batch({name: torch.from_numpy(array) for name, array in inputs.items()}, token_indices.ravel(), slots)
