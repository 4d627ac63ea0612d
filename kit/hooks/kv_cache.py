"""A KV cache that is allocated ahead, written in place and compacted as rows finish."""

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel

from kit import memory
from kit.hooks.plan import Indices

_CPU_BYTE_RANGE = 3 * 2**30, 8 * 2**30  # within this range, a cache in main memory may be as large as the weights


class _PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of the written part of two buffers [rows, heads, capacity, d_head]."""

    def __init__(self, template: DynamicLayer, row_count: int, length: int, capacity: int) -> None:
        super().__init__()
        self.allocate_buffers(template, row_count, length, capacity)

    def allocate_buffers(self, template: DynamicLayer, row_count: int, length: int, capacity: int) -> None:
        self.buffers = [
            states.new_empty(row_count, states.shape[1], capacity, states.shape[3])
            for states in (template.keys, template.values)
        ]
        self.dtype, self.device, self.is_initialized = template.keys.dtype, template.keys.device, True
        self.set_size(row_count, length)

    def set_size(self, row_count: int, length: int) -> None:
        self.keys, self.values = (buffer[:row_count, :, :length] for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        self.set_size(len(key_states), start + key_states.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values


class PreallocatedKVCache(Cache):
    """One row per sequence, padded on the left to `length` tokens, in buffers of `capacity` tokens."""

    layers: list[_PreallocatedLayer]

    def __init__(self, template: Cache, row_count: int, length: int, capacity: int) -> None:
        super().__init__(layers=[_PreallocatedLayer(layer, row_count, length, capacity) for layer in template.layers])
        self.capacity = capacity

    def fill_rows(self, first_row: int, source: Cache, slots: list[Indices]) -> None:
        """Copy sequences out of the cache of a packed batch. Padding repeats a real token, and is masked."""
        length = self.get_seq_length()
        padded = np.stack([path[np.arange(len(path) - length, len(path)).clip(0)] for path in slots])  # [rows, length]
        index = torch.from_numpy(np.stack(np.divmod(padded, source.get_seq_length())))  # the source's row and column
        for layer, packed in zip(self.layers, source.layers, strict=True):
            index = index.to(layer.device)
            for buffer, states in zip(layer.buffers, (packed.keys, packed.values), strict=True):
                buffer[first_row : first_row + len(slots), :, :length] = states[index[0], :, index[1]].transpose(1, 2)

    def resize(self, kept_count: int, row_count: int, length: int, capacity: int) -> None:
        """Move the first `kept_count` rows to buffers of a new shape, one layer at a time to bound peak memory."""
        self.capacity = capacity
        copied_length = min(length, self.get_seq_length())
        for layer in self.layers:
            old_states = layer.keys, layer.values
            layer.allocate_buffers(layer, row_count, length, capacity)
            for buffer, states in zip(layer.buffers, old_states, strict=True):
                buffer[:kept_count, :, : length - copied_length] = 0
                buffer[:kept_count, :, length - copied_length : length] = states[:kept_count, :, -copied_length:]

    def set_length(self, length: int) -> None:
        """Show the first `length` columns, for a caller that writes to the layers itself."""
        for layer in self.layers:
            layer.set_size(len(layer.keys), length)

    def zero_unwritten_columns(self) -> None:
        """Make the columns past the current length safe to mask, since NaN would cross an attention mask."""
        length = self.get_seq_length()
        for layer in self.layers:
            for buffer in layer.buffers:
                buffer[:, :, length:] = 0

    def compact(self, kept_rows: Indices) -> Indices:
        """Drop all other rows by moving the last ones over them. Return the old index of each new row."""
        order = np.arange(len(kept_rows))
        free_rows = np.setdiff1d(order, kept_rows)
        order[free_rows] = kept_rows[kept_rows >= len(kept_rows)]
        moves = torch.from_numpy(np.stack([free_rows, order[free_rows]]))  # the destination and source rows
        for layer in self.layers:
            for states in (layer.keys, layer.values) if len(free_rows) else ():
                moves = moves.to(layer.device)
                states[moves[0]] = states[moves[1]]
            layer.set_size(len(kept_rows), layer.get_seq_length())
        return order


def create_prefill_cache(layer_count: int) -> Cache:
    """Return an empty cache that keeps every token, in layers with a sliding window too."""
    cache = DynamicCache()
    cache.layers += [DynamicLayer() for _ in range(layer_count)]
    return cache


def get_max_cache_tokens(model: PreTrainedModel, token_width: int) -> int:
    """Return how many tokens of `token_width` cached values each fit in the memory set aside for generation."""
    if (device := model.device).type == "cuda":
        reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        budget = (torch.cuda.mem_get_info(device)[0] + reusable_bytes) // 2
    else:
        budget = min(np.clip(model.get_memory_footprint(), *_CPU_BYTE_RANGE), memory.get_available_memory() // 2)
    return int(budget // max(1, token_width * model.dtype.itemsize))
