"""One pass of a few tokens through plain transformers, against which sites and optimisations are checked."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kit.hooks.attention import use_attention_wrappers
from kit.hooks.runner import attend_with_pattern, get_cache_keyword, get_input_device
from kit.hooks.scope import Scope
from kit.hooks.sites import ModuleCall, ModuleCalls, is_classifier

_MIN_LENGTH = 5
_NOISE_FACTOR = 6  # the tolerance, as a multiple of the model's own rounding noise
_MIN_TOLERANCE = 3e-5


@dataclass(frozen=True)
class Reference:
    """What plain transformers gives for one sequence."""

    token_ids: list[int]
    logits: Tensor  # [2, tokens, vocabulary]; row 1 has embeddings that differ from row 0's by rounding
    cache_widths: list[int]  # by layer, the size of a token's keys and values; empty if the cache holds other state
    # The first block's output [2, tokens, d], by site name. It has far less rounding noise than the logits.
    early_activations: dict[str, Tensor] = field(default_factory=dict)


def compute_error(actual: Tensor, reference: Tensor) -> float:
    """Return the distance of `actual` [tokens, d] from row 0 of `reference` [2, tokens, d], in units of the tolerance.

    The tolerance follows the noise between the two rows, so it suits any dtype, kernel and quantisation.
    """
    expected, perturbed = reference.float()
    noise = _compute_distance(perturbed, expected)
    tolerance = max(_NOISE_FACTOR * noise, torch.finfo(reference.dtype).eps, _MIN_TOLERANCE)
    return _compute_distance(actual.cpu().float(), expected) / tolerance


def choose_token_ids(config: PreTrainedConfig, count: int) -> list[int]:
    """Return ids spread over the lower half of the vocabulary, since special tokens are at its ends."""
    size = getattr(config, "vocab_size", 256)
    return list(map(int, np.linspace(size // 16, size // 2, count)))


def record_reference(
    scope: Scope, model: PreTrainedModel, modules: Iterable[nn.Module], *, use_cache: bool
) -> tuple[Reference, ModuleCalls]:
    """Run the model in `scope`, and return its outputs with the calls of each of `modules`, in order of completion."""
    config = model.config.get_text_config()
    head_counts = [value for name, value in vars(config).items() if "head" in name]
    length = next(count for count in itertools.count(_MIN_LENGTH) if count not in head_counts)  # tells the axes apart
    token_ids = choose_token_ids(config, length)
    if getattr(config, "bos_token_id", None) in range(getattr(config, "vocab_size", 0)):
        token_ids[0] = config.bos_token_id
    row_count = 1 if is_classifier(type(model).__name__) else 2
    inputs = torch.tensor([token_ids] * row_count).to(get_input_device(model))
    pending_inputs: dict[nn.Module, Tensor | None] = {}
    calls: ModuleCalls = defaultdict(list)

    def copy_tensor(value: object) -> Tensor | None:
        """Copy a tensor of activations, which may be modified in place later. Of others, keep the shape."""
        if not isinstance(value, Tensor):
            return None
        is_activation = length in value.shape or value.shape[-1:] == (getattr(config, "hidden_size", 0),)
        return value.clone() if is_activation else torch.empty(value.shape, device="meta")

    def record_input(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        pending_inputs[module] = copy_tensor(args[0] if args else kwargs.get("hidden_states"))

    def record_output(module: nn.Module, args: object, output: object) -> None:
        outputs = [*output, None, None] if isinstance(output, tuple | list) else [output, None]
        calls[module].append(ModuleCall(pending_inputs[module], *map(copy_tensor, outputs[:2])))

    if row_count == 2:
        scope.register_thread_hook(model.get_input_embeddings(), _perturb_second_row, is_input=False)
    for module in modules:
        scope.register_thread_hook(module, record_input, is_input=True)
        scope.register_thread_hook(module, record_output, is_input=False)
    options = {"use_cache": use_cache} if row_count == 2 else {}
    with use_attention_wrappers([attend_with_pattern]):
        output = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)
    cache = getattr(output, get_cache_keyword(model) or "", None)
    return Reference(token_ids, output.logits.cpu(), _get_cache_widths(cache, length)), dict(calls)


def _perturb_second_row(module: nn.Module, args: object, embeddings: Tensor) -> Tensor:
    """Move some of row 1's values by one unit in the last place, so that everything after them rounds differently."""
    embeddings = embeddings.clone()
    embeddings[1:, ..., ::8] *= 1 + torch.finfo(embeddings.dtype).eps
    return embeddings


def _get_cache_widths(cache: DynamicCache | None, length: int) -> list[int]:
    layers = cache.layers if cache is not None and type(cache) is DynamicCache else []
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not is_plain or any(layer.get_seq_length() != length for layer in layers):
        return []
    return [layer.keys[0, :, 0].numel() + layer.values[0, :, 0].numel() for layer in layers]


def _compute_distance(actual: Tensor, expected: Tensor) -> float:
    """Return the relative distance of the median token. In a mixture of experts, rounding can reroute one token."""
    actual, expected = (values - values.mean(-1, keepdim=True) for values in (actual, expected))
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
