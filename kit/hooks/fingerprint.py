"""A model's identity: everything about it that can be hashed, and its output on a fixed input for what cannot."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit import cache, hashing, store
from kit.hooks.runner import get_input_device, use_inference_mode
from kit.hooks.sites import is_classifier
from kit.hooks.tokens import Tokenizer

# Code from these packages is identified by their versions. The name of a model's remote code includes its revision.
_VERSIONED_PACKAGES = {
    *("torch", "transformers", "transformers_modules", "tokenizers", "peft", "accelerate"),
    *("bitsandbytes", "torchao", "compressed_tensors", "kernels"),
}
_IGNORED_ATTRIBUTES = {"_parameters", "_buffers", "_modules", "name_or_path", "_is_hf_initialized"}
_IGNORED_CONFIG_KEYS = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
_TOKENIZER_ATTRIBUTES = ("special_tokens_map", "split_special_tokens", "model_input_names", "chat_template")
_REFERENCE_IDS = (5, 6)  # the shortest input on which attention and positions matter
_CLASSIFIER_REFERENCE_IDS = (5, 6, 7, 8)  # some encoders pool groups of tokens
_REFERENCE_OUTPUT_SIZE = 1024
_MAX_ROUNDING_ERROR = 1e-4  # relative; another thread count or processor changes a float32 output by about 1e-6


def compute_fingerprint(model: PreTrainedModel, tokenizer: Tokenizer, head: nn.Module | None = None) -> str | None:
    """Return a model's identity in cache keys, or None if it runs the user's own code, which may depend on anything.

    Args:
        model: A language model or a classifier.
        tokenizer: Its tokenizer.
        head: A classifier's final layer, whose weights are excluded.
    """
    if _ModuleState(model).user_code:
        return None
    with use_inference_mode(model):
        output = _compute_output(model, _REFERENCE_IDS if head is None else _CLASSIFIER_REFERENCE_IDS)
        state = _ModuleState(model)  # after the forward pass, which resets state such as dynamic RoPE's
    static_hash = hashing.compute_hash(
        [
            state.attributes,
            {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in state.packages},
            hashing.hash_tensors(_iterate_tensors(model, head)),
            hashing.hash_tensors(buffer for buffer in model.buffers() if not buffer.is_meta),  # unsaved ones too
            _describe_config(model),
            [model.config._attn_implementation, model.device.type, str(getattr(model, "generation_config", ""))],
            _describe_tokenizer(tokenizer),
        ]
    )
    return hashing.compute_hash([static_hash, _match_reference_output(static_hash, output)])


def describe_model(model: PreTrainedModel, token_ids: Sequence[int]) -> store.JSONObject:
    """Return a model's identity in a training checkpoint, which depends on no device, library version or cache.

    Args:
        model: The model before training.
        token_ids: One training input, on which the model's output is recorded.
    """
    with use_inference_mode(model):
        output = _compute_output(model, token_ids)
    adapter_states = [
        [module.disable_adapters, module.active_adapters, getattr(module, "scaling", None)]
        for module in model.modules()
        if hasattr(module, "base_layer")
    ]
    settings = {
        "weights": hashing.hash_tensors(weight for _, weight in sorted(model.named_parameters())),
        "adapters": hashing.compute_hash(adapter_states),
        "hooks or custom modules": sorted(_ModuleState(model).user_code),
    }
    tolerance = max(2e-3, 8 * torch.finfo(model.dtype).eps)  # relative, for another device
    return {"settings": settings | _describe_config(model), "output": output.tolist(), "tolerance": tolerance}


class _ModuleState:
    """The attributes of a model's modules, and the origin of the code that they run.

    Attributes:
        attributes: For each module, its path, its code and its attributes, such as whether an adapter is enabled.
        packages: The libraries that the code is from.
        user_code: The names of hooks, classes and functions that are from none of `_VERSIONED_PACKAGES`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.packages = {"tokenizers"}
        self.user_code: set[str] = set()
        self._describe_value([nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks])
        self.attributes = [[path, *self._describe_module(module)] for path, module in model.named_modules()]

    def _describe_module(self, module: nn.Module) -> Iterator[object]:
        yield self._describe_code(module), self._describe_code(module.forward)
        for name, value in sorted(vars(module).items()):
            if name not in _IGNORED_ATTRIBUTES and not (isinstance(value, dict | set) and not value):
                description = self._describe_value(value)
                if "_hooks" not in name:  # a library's own hooks only record outputs, and their ids vary
                    yield name, description

    def _describe_value(self, value: object) -> object:
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Tensor | np.ndarray | np.generic):
            tensor = torch.as_tensor(value)
            return None if tensor.is_meta else hashing.hash_tensors([tensor])
        if isinstance(value, dict):
            return {str(key): self._describe_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return list(map(self._describe_value, sorted(value, key=str) if isinstance(value, set) else value))
        if hasattr(value, "pre_forward"):  # a hook of accelerate, or a sequence of them
            return [self._describe_code(value), self._describe_value(getattr(value, "hooks", ()))]
        return self._describe_code(value) if callable(value) else type(value).__name__

    def _describe_code(self, code: object) -> str:
        """Return the name of a function or of an object's class, and record where it is defined."""
        if isinstance(code, partial | MethodType):
            return self._describe_code(code.func if isinstance(code, partial) else code.__func__)
        definition = code if isinstance(code, FunctionType | BuiltinFunctionType | type) else type(code)
        name = f"{definition.__module__}.{definition.__qualname__}"
        package = name.partition(".")[0]
        # `functools.wraps` copies `__module__`, so a wrapper is recognised by its globals.
        wrapper_package = getattr(definition, "__globals__", {}).get("__name__", package).partition(".")[0]
        if package in _VERSIONED_PACKAGES and wrapper_package in {*_VERSIONED_PACKAGES, "contextlib"}:
            self.packages.add(package)
        else:
            self.user_code.add(name)
        return name


def _iterate_tensors(model: nn.Module, head: nn.Module | None) -> Iterator[Tensor]:
    """Yield the saved tensors outside `head`, each once. Offloaded ones are loaded a module at a time."""
    from accelerate.utils import align_module_device

    tensors = model.state_dict(keep_vars=True)
    excluded_ids = set() if head is None else set(map(id, head.parameters()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or id(tensor) in excluded_ids:
            continue
        excluded_ids.add(id(tensor))
        if tensor.is_meta:
            path, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(path), "cpu"):
                yield getattr(module, attribute)
        else:
            yield tensor


def _describe_config(model: PreTrainedModel) -> store.JSONObject:
    """Return the entries of the model's config, with a dotted name for each nested one."""

    def flatten_entries(entries: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
        for key, value in entries.items():
            if isinstance(value, dict):
                yield from flatten_entries(value, f"{prefix}{key}.")
            elif key not in _IGNORED_CONFIG_KEYS:
                yield prefix + key, value

    return dict(flatten_entries(json.loads(model.config.to_json_string(use_diff=False)), "config."))


def _describe_tokenizer(tokenizer: Tokenizer) -> object:
    settings = [getattr(tokenizer, name, None) for name in _TOKENIZER_ATTRIBUTES]
    if not tokenizer.is_fast:
        return [str(settings), tokenizer.get_vocab()]
    tokenizer("")  # resets the truncation and padding that the last call left in the backend
    return [str(settings), tokenizer.backend_tokenizer.to_str()]


def _compute_output(model: PreTrainedModel, token_ids: Sequence[int]) -> NDArray[np.float64]:
    """Return a sample of a language model's logits, or of a classifier's last hidden states."""
    input_ids = torch.tensor([token_ids], device=get_input_device(model))
    forward = model.base_model if is_classifier(type(model).__name__) else partial(model, use_cache=False)
    output = forward(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))[0].flatten()
    indices = torch.linspace(0, len(output) - 1, _REFERENCE_OUTPUT_SIZE, dtype=torch.float64).long()
    return output[indices].float().nan_to_num(0, 0, 0).cpu().double().numpy()


def _match_reference_output(static_hash: str, output: NDArray[np.float64]) -> str:
    """Return the id of the stored output that equals `output` up to rounding, and store `output` if there is none."""
    prefix = cache.get_cache_path("references", static_hash)
    for path in sorted(prefix.parent.glob(f"{prefix.name}-*")):
        with suppress(OSError, ValueError):  # a file that is corrupt or has been removed
            stored = np.frombuffer(path.read_bytes())
            if np.linalg.norm(output - stored) <= _MAX_ROUNDING_ERROR * np.linalg.norm(output):
                return path.name
    path = prefix.with_name(f"{prefix.name}-{hashing.compute_hash(output)}")
    cache.check_writable(path)
    with store.atomic_write(path) as temporary_path:
        temporary_path.write_bytes(output.tobytes())
    return path.name
