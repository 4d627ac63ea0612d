"""Load codebook models. The authors' checkpoints are read strictly: every tensor is used, and none may be missing."""

import itertools
import json
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from kit import hashing, hooks, probes, provenance, store
from kit.studies.codebook import codes, storage, tokfsm
from kit.studies.codebook.model import CodebookModel

type BaseModel = store.PathLike | PretrainedConfig | torch.nn.Module | hooks.LanguageModel | None
type _CodebookTensors = dict[
    tuple[int, str], dict[tuple[str, int], torch.Tensor]
]  # by (layer, cb_at), then (name, head)

# The published configs do not name their base models.
_BASE_MODELS = {
    "TinyStories-1Layer-21M-Codebook": "roneneldan/TinyStories-1Layer-21M",
    "pythia410m_wikitext_attn_codebook_model": "EleutherAI/pythia-410m-deduped",
    "TokFSM_k1_codebook_model": "tokfsm",
}
_MODEL_TYPES = {"GPTNeoCodebookModel": "gpt_neo", "GPTNeoXCodebookModel": "gpt_neox"}
_SIMILARITIES = {"inner_product": "cosine", "euclidean": "euclidean"}
_PARAMETER_NAMES = {"codebook.weight": "codes", "ln.weight": "gain", "ln.bias": "bias"}
_CODEBOOK_KEY_PATTERN = re.compile(
    r"model\.\w+\.\w+\.(?P<layer>\d+)\.(?P<module>attn\.attention|attention|mlp)\.codebook_layer\."
    r"(?:codebook\.(?P<head>\d+)\.)?(?P<parameter>codebook\.weight|ln\.weight|ln\.bias)"
)


def load(source: store.PathLike, base: BaseModel = None, **options: Any) -> CodebookModel:
    """Load a codebook model from a file that `CodebookModel.save` wrote, or from a checkpoint in the authors' format.

    Args:
        source: A safetensors file, or a directory or hub name for `load_pretrained`.
        base: The base model, or anything that `kit.load` takes. The default is the model that the file names.
        **options: Passed to `kit.load`, such as `device`.

    Returns:
        The model. Fine-tuned weights are loaded into a copy of `base`.

    Example:
        >>> cb = kit.studies.codebook
        >>> cb.attach(lm, ["blocks.2.hook_mlp_out"], n_codes=16).save("codebooks.safetensors")
        >>> cb.load("codebooks.safetensors", base=lm).codebooks["blocks.2.hook_mlp_out"].n_codes
        16
    """
    if Path(source).is_file() or Path(source).suffix == ".safetensors":
        return CodebookModel(**storage.load_model_arguments(source, base, **options))
    if isinstance(base, hooks.LanguageModel):
        options = {"device": base.model.device, "batch_tokens": base.batch_tokens} | options
    return load_pretrained(source, base, **options)


def load_pretrained(
    name_or_folder: store.PathLike, base: BaseModel = None, *, revision: str | None = None, **options: Any
) -> CodebookModel:
    """Load a GPT-Neo or GPT-NeoX checkpoint in the authors' format.

    Args:
        name_or_folder: A directory, or a hub name such as "taufeeque/TinyStories-1Layer-21M-Codebook".
        base: The name, directory, config or instance of the model that it was made from. Only the architecture is used.
            The three published checkpoints need none.
        revision: The hub revision.
        **options: Passed to `kit.load`, such as `device`.

    Returns:
        The model, which quantises the first token too, as the authors' code does.
    """
    name, directory = str(name_or_folder), Path(name_or_folder)
    if not directory.is_dir():
        with hooks.hub.translate_hub_errors(name):
            directory = Path(
                snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.txt", "pytorch_model.bin"])
            )
    settings, state = _read_checkpoint(directory, name)
    config = _get_base_config(base if base is not None else _BASE_MODELS.get(Path(name).name), name)
    if _MODEL_TYPES.get(settings["architectures"][0]) != config.model_type:
        raise ValueError(f"{name} is a {settings['architectures'][0]}, and the base is a {config.model_type}.")
    weights, codebook_tensors = _partition_state(state)
    codebooks = _build_codebooks(settings, codebook_tensors, config, name)
    tokenizer = str(directory) if (directory / "tokenizer_config.json").exists() else getattr(base, "tokenizer", None)
    lm = hooks.loading.load_language_model(
        _build_base_model(config, weights, name), tokenizer=options.pop("tokenizer", tokenizer), **options
    )
    provenance.record_input(
        "models",
        name,
        {
            "revision": hashing.hash_file(directory / "pytorch_model.bin"),
            "dtype": "float32",
            "device": str(options.get("device") or "cpu"),
        },
    )
    return CodebookModel(lm, codebooks, skip_first=False, finetuned=True)


def _read_checkpoint(directory: Path, name: str) -> tuple[store.JSONObject, dict[str, torch.Tensor]]:
    """Return the contents of config.json and pytorch_model.bin."""
    if missing := [file for file in ("config.json", "pytorch_model.bin") if not (directory / file).exists()]:
        raise FileNotFoundError(f"{name} has no {missing[0]}, so it is not a checkpoint in the authors' format.")
    try:
        settings = json.loads((directory / "config.json").read_bytes())
        state = torch.load(directory / "pytorch_model.bin", map_location="cpu", weights_only=True)
    except (ValueError, RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        raise ValueError(
            f"{name}: config.json or pytorch_model.bin is truncated, or holds more than tensors."
        ) from None
    if missing := [field for field in ("architectures", "codebook_at", "k_codebook") if field not in settings]:
        raise ValueError(f"{name}: config.json has no {missing[0]}, so it is not a codebook checkpoint.")
    return settings, state


def _get_base_config(base: BaseModel, name: str) -> PretrainedConfig:
    if base is None:
        raise ValueError(f"{name} does not say which model it was made from; pass base=.")
    if isinstance(base, str | Path):
        with hooks.hub.translate_hub_errors(str(base)):
            return (
                tokfsm.create_config()
                if base == "tokfsm"
                else AutoConfig.from_pretrained(base, trust_remote_code=False)
            )
    return base.model.config if isinstance(base, hooks.LanguageModel) else getattr(base, "config", base)


def _partition_state(state: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], _CodebookTensors]:
    """Return the base model's weights under transformers' names, and the codebooks' tensors. Buffers are dropped."""
    weights = {}
    codebook_tensors: _CodebookTensors = defaultdict(dict)
    for key, tensor in state.items():
        if match := _CODEBOOK_KEY_PATTERN.fullmatch(key):
            location = int(match["layer"]), "mlp" if match["module"] == "mlp" else "attn_preproj"
            codebook_tensors[location][_PARAMETER_NAMES[match["parameter"]], int(match["head"] or 0)] = tensor
        elif not key.endswith(("attention.bias", "masked_bias", "rotary_emb.inv_freq")):
            weights[key.removeprefix("model.").replace("mlp.module_layer.", "mlp.")] = tensor
    return weights, codebook_tensors


def _list_codebooks(settings: store.JSONObject, config: PretrainedConfig) -> list[tuple[int, str, int, int]]:
    """Return the layer, `cb_at`, group count and k of each codebook in config.json, in its old or its new spelling."""
    layers = settings.get("layers_to_snap")
    # Each of these fields has one value, or one for each `cb_at`.
    fields = np.broadcast(
        settings["codebook_at"],
        settings.get("codebook_type", "vanilla"),
        settings.get("num_codebooks", 1),
        settings["k_codebook"],
    )
    return [
        (
            layer % config.num_hidden_layers if layer < 0 else layer,
            codes.LEGACY_CB_AT.get(cb_at, str(cb_at)),
            1 if codebook_type == "vanilla" else int(config.num_attention_heads if groups == -1 else groups),
            int(k),
        )
        for layer, (cb_at, codebook_type, groups, k) in itertools.product(
            range(config.num_hidden_layers) if layers in (None, "all") else layers, fields
        )
    ]


def _build_codebooks(
    settings: store.JSONObject, tensors: _CodebookTensors, config: PretrainedConfig, name: str
) -> dict[str, probes.Codebook]:
    """Build the codebooks that config.json lists, which must use all of `tensors`."""
    if (metric := settings.get("similarity_metric", "inner_product")) not in _SIMILARITIES:
        raise ValueError(f"{name}: similarity_metric must be one of {', '.join(_SIMILARITIES)}, got {metric!r}.")
    codebooks = {}
    for layer, cb_at, groups, k in _list_codebooks(settings, config):
        if cb_at not in ("attn_preproj", "mlp"):
            raise ValueError(f"{name}: codebook_at must be attn_preproj or mlp, got {cb_at!r}.")
        by_head = tensors.pop((layer, cb_at), {})
        if by_head.keys() != set(itertools.product(_PARAMETER_NAMES.values(), range(groups))):
            raise ValueError(
                f"{name}: config.json lists {groups} codebooks at {cb_at} {layer}, and the weights differ."
            )
        state = {key: torch.stack([by_head[key, head] for head in range(groups)]) for key in _PARAMETER_NAMES.values()}
        codebook = codebooks[f"blocks.{layer}.{codes.CB_AT_TO_SITE[cb_at]}"] = probes.Codebook(
            width=state["gain"].numel(),
            n_codes=state["codes"].shape[1],  # the configs and the paper do not always match the tensors
            k=k,
            groups=groups,
            similarity=_SIMILARITIES[metric],
            loss=settings.get("loss", "aeloss"),
        )
        codebook.load_state_dict(state | {"usage": codebook.usage})
    if tensors:
        raise ValueError(f"{name} has a codebook at (layer, cb_at)={min(tensors)} that config.json does not list.")
    return codebooks


def _build_base_model(config: PretrainedConfig, weights: dict[str, torch.Tensor], name: str) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    expected = model.state_dict()
    if "embed_out.weight" in weights and "embed_out.weight" not in expected:
        weights["lm_head.weight"] = weights.pop("embed_out.weight")
    for key in sorted(expected.keys() | weights.keys()):
        stored_shape, base_shape = (
            list(state[key].shape) if key in state else "absent" for state in (weights, expected)
        )
        if stored_shape != base_shape:
            raise ValueError(
                f"{name} fits another base model: {key} is {stored_shape} there, and {base_shape} in the base."
            )
    model.load_state_dict(weights)
    return model
