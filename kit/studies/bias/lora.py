"""LoRA adapters: attach one for training, merge it into the weights, and save what was merged in peft's format.

A model keeps the factors of every adapter that was merged into it. Their products add up to its difference from its
base checkpoint, so concatenating them along the rank gives one adapter for any number of rounds of training.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from kit import hooks
from kit.hooks import adapters, hub

if TYPE_CHECKING:
    from peft import LoraConfig

FACTORS_ATTRIBUTE = "kit_lora_factors"  # on a transformers model: by layer name, A [rank, in] and B [out, rank]


def attach_adapter(lm: hooks.LanguageModel, rank: int, depths: Sequence[float], include_mlp: bool, seed: int) -> None:
    """Insert a new adapter into the linear layers of the blocks between `depths`, in place."""
    from peft import get_peft_model

    start, stop = map(lm.get_layer_at_depth, depths)
    layer_names = [
        name
        for name, module in lm.model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and (block_index := re.search(r"\.(\d+)\.", name))
        and start <= int(block_index[1]) < stop
        and (include_mlp or re.search("attn|attention", name))
    ]
    if not layer_names:
        raise ValueError(f"lora_depth={list(depths)} contains no layer to adapt; pass two rising depths from 0 to 1.")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        get_peft_model(lm.model, _build_config(lm.model, layer_names, rank))
    for layer in map(lm.model.get_submodule, layer_names):
        if layer.weight.dtype == torch.float32:  # the adapter's precision
            layer.forward = partial(
                _run_adapted_layer, layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
            )


@torch.no_grad()
def merge_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """Merge any adapter of `model`, record its factors, and return `model`. Shared weights are not written to."""
    from peft import tuners, utils

    factors = vars(model).setdefault(FACTORS_ATTRIBUTE, {})
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, tuners.tuners_utils.BaseTunerLayer | utils.AuxiliaryTrainingWrapper):
            continue
        if (
            type(layer) is not tuners.lora.Linear
            or layer is model.get_output_embeddings()  # its weight may be tied
            or not list(layer.lora_A) == layer.active_adapters == ["default"]
            or any((layer.lora_variant, layer.lora_bias["default"], layer.merged, layer.disable_adapters))
        ):
            raise ValueError(
                f"The adapter of {name} is not a single, active, plain LoRA inside a block; merge it with peft's "
                "merge_and_unload, and load that model."
            )
        weight = layer.base_layer.weight
        weight.data = (weight + layer.get_delta_weight("default")).to(weight.dtype)
        down = layer.lora_A["default"].weight.data.float().cpu()
        up = layer.lora_B["default"].weight.data.float().cpu() * layer.scaling["default"]
        earlier_down, earlier_up = factors.get(name, (down[:0], up[:, :0]))
        factors[name] = torch.cat([earlier_down, down]), torch.cat([earlier_up, up], dim=1)
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)
    vars(model).pop("_hf_peft_config_loaded", None)
    return model


def write_adapter(lm: hooks.LanguageModel, directory: Path) -> None:
    """Write the factors that were merged into `lm` as one peft adapter of its base checkpoint."""
    model, base_name = lm.model, lm.model.name_or_path
    if not (factors := getattr(model, FACTORS_ATTRIBUTE, None)):
        raise ValueError(
            "merge=False needs an adapter, but this model was trained in full, with lora_rank=None, or was loaded "
            "from a merged checkpoint; use merge=True."
        )
    if not base_name:
        raise ValueError("merge=False needs a base checkpoint, but the model was not loaded from one; use merge=True.")
    if Path(base_name).is_dir():
        base_name, revision = str(Path(base_name).resolve()), None
    else:
        details = lm.backend.source[1] if lm.backend.source else {"revision": hub.get_revision(base_name, {})}
        revision = details.get("base_revision", details["revision"])

    rank = max(len(down) for down, _ in factors.values())
    tensors = {}
    for name, (down, up) in factors.items():  # a layer that fewer rounds adapted is padded with zeros
        tensors[f"base_model.model.{name}.lora_A.weight"] = nn.functional.pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"base_model.model.{name}.lora_B.weight"] = nn.functional.pad(up, (0, rank - len(down)))
    options = {"task_type": "CAUSAL_LM", "base_model_name_or_path": base_name, "revision": revision}
    _build_config(model, list(factors), rank, inference_mode=True, **options).save_pretrained(directory)
    save_file(tensors, directory / "adapter_model.safetensors", metadata={"format": "pt"})
    _check_round_trip(model, adapters.Adapter(str(directory), {}))


def _run_adapted_layer(base_layer: nn.Module, down: nn.Linear, up: nn.Linear, inputs: Tensor) -> Tensor:
    """Accumulate the update in its matrix product. peft would write it out, multiply it by 1, and then add it."""
    outputs = base_layer(inputs)
    return torch.addmm(outputs.flatten(0, -2), down(inputs).flatten(0, -2), up.weight.T).view_as(outputs)


def _check_round_trip(model: PreTrainedModel, adapter: adapters.Adapter) -> None:
    """Raise `ValueError` unless the base checkpoint and `adapter` together give the weights of `model`."""
    hub_kwargs = hub.get_hub_kwargs(adapter.base_name, adapter.base_options)
    with hub.translate_hub_errors(adapter.base_name):
        base_model = type(model).from_pretrained(adapter.base_name, dtype=model.dtype, **hub_kwargs)
    loaded_weights = merge_adapter(adapter.attach(base_model)).state_dict()
    for name, weight in model.named_parameters():
        loaded = loaded_weights.get(name, torch.empty(0)).to(weight)
        is_adapted = name.removesuffix(".weight") in getattr(model, FACTORS_ATTRIBUTE)
        tolerance = 8 * torch.finfo(weight.dtype).eps * weight.abs().max().item() if is_adapted else 0
        if loaded.shape != weight.shape or not torch.allclose(loaded, weight, rtol=0, atol=tolerance):
            raise ValueError(
                f"An adapter of {adapter.base_name} would not reproduce the weight {name}, which was also changed by "
                "full fine-tuning or in place; use merge=True."
            )


def _build_config(model: PreTrainedModel, layer_names: list[str], rank: int, **options: object) -> "LoraConfig":
    """Return the config of an adapter whose update is B @ A, without scaling."""
    from peft import LoraConfig

    is_transposed = any(isinstance(model.get_submodule(name), Conv1D) for name in layer_names)
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=layer_names, fan_in_fan_out=is_transposed, **options)
