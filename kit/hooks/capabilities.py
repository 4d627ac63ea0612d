"""The optimisations that a call may use, and the lengths at which a config says that they stop being exact."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

# A few tokens cannot reveal behaviour that depends on length, so these config fields are read instead.
# An attention window is counted in columns, which differ from positions in a prefix tree.
_WINDOW_FIELDS = ("sliding_window", "sliding_window_size", "window_size", "attention_window_size")
# Past one of these lengths, a token's output may depend on its column, or on the width of the whole batch.
_THRESHOLD_FIELDS = (
    *("attention_chunk_size", "local_attn_chunk_length", "lsh_attn_chunk_length"),
    *("floor_scale", "log_scaling_n_floor", "index_topk", "indexer_budget", "keep_window_size"),
)


@dataclass(frozen=True)
class ModelCapabilities:
    """Which optimisations are exact. By default none is, and a model gets one whole, unpadded sequence at a time."""

    causal: bool = False  # later tokens cannot affect earlier ones, so sequences can be truncated
    bidirectional: bool = False  # later tokens were seen to affect earlier ones
    selects_logits: bool = False  # the unembedding can run on selected tokens
    takes_position_ids: bool = False  # position ids that count from 0 equal the model's own
    pads_rows: bool = False  # sequences can share a batch, padded on the right
    max_tree_width: int = 0  # the widest pack in which no attention window is reached
    skips_tokens: bool = False  # MLPs and attention projections can run on selected tokens
    cache_widths: tuple[int, ...] = ()  # by layer, the size of a token's keys and values; empty if there is no KV cache
    pads_cache: bool = False  # sequences can share a KV cache, padded on the left
    verifies_drafts: bool = False  # a wrapper of the attention function can decode several tokens of a row at once
    max_batched_length: int = sys.maxsize  # a longer sequence runs whole and alone

    def can_batch(self, length: int) -> bool:
        """Return whether a sequence of `length` tokens can share a forward pass with others."""
        return self.pads_rows and length <= self.max_batched_length


def list_layer_values(config: PreTrainedConfig, *names: str) -> list[Any]:
    """Return the values of config fields, for each layer if the layers differ. A missing field gives None."""
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return [getattr(layer_config, name, None) for layer_config in configs for name in names]


def get_max_batched_length(config: PreTrainedConfig) -> int:
    """Return the length past which the model computes differently, as LongRoPE does for every row of the batch."""
    lengths = list_layer_values(config, *_THRESHOLD_FIELDS)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (entry for entry in (parameters, *parameters.values()) if isinstance(entry, dict)):  # by layer type
        if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
            lengths.append(rope.get("original_max_position_embeddings"))
        elif "dynamic" in rope.get("rope_type", ""):
            lengths.append(config.max_position_embeddings)
    return _get_min_length(lengths)


def get_max_tree_width(config: PreTrainedConfig) -> int:
    """Return the widest pack that reaches no attention window, length threshold or context length."""
    windows = list_layer_values(config, *_WINDOW_FIELDS, "max_position_embeddings")
    return _get_min_length([*windows, get_max_batched_length(config)])


def _get_min_length(lengths: Iterable[object]) -> int:
    return min((length for length in lengths if isinstance(length, int) and length > 0), default=sys.maxsize)
