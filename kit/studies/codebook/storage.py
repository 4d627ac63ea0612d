"""The file format of a saved codebook model: one safetensors file, with the codebooks and what identifies their base.

A model with fine-tuned weights stores them. A frozen one stores a reference output of its base model.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from kit import hooks, probes, store, training

_FORMAT = 1
_MAX_RELATIVE_ERROR = 0.05  # of the reference output, which allows for another device or precision


def save_model(
    path: store.PathLike,
    lm: hooks.LanguageModel,
    codebooks: Mapping[str, probes.Codebook],
    skip_first: bool,
    finetuned: bool,
) -> None:
    """Write the arguments of a `CodebookModel`."""
    config = {
        "base": lm.model.name_or_path,
        "skip_first": skip_first,
        "finetuned": finetuned,
        "codebooks": {site: codebook.config for site, codebook in codebooks.items()},
    }
    base_tensors = _collect_weights(lm) if finetuned else {"fingerprint": _compute_reference_output(lm)}
    store.save_tensors(path, "CodebookModel", _FORMAT, config, collect_codebook_tensors(codebooks) | base_tensors)


def load_model_arguments(
    path: store.PathLike, base: store.PathLike | nn.Module | hooks.LanguageModel | None, **options: Any
) -> dict[str, Any]:
    """Read the arguments of a `CodebookModel`. If `base` is None, the model that the file names is loaded."""
    config, tensors = store.load_tensors(path, "CodebookModel", _FORMAT)
    if base is None and not config["base"]:
        raise ValueError(f"{path} was trained from scratch, so it needs base=, a model of the same shape.")
    lm = hooks.loading.load_language_model(config["base"] if base is None else base, **options)
    if not _matches_base(lm, tensors):
        raise ValueError(
            f"{path} was made for {config['base'] or 'another model'}, and the given base differs from it."
        )
    if config["finetuned"]:
        training.check_trainable(lm.model)
        lm = lm if base is None else lm.copy()  # the caller's weights are not modified
        for name, weight in _collect_weights(lm).items():
            weight.data.copy_(tensors[name])
    codebooks = {site: probes.Codebook(**arguments) for site, arguments in config["codebooks"].items()}
    for site, codebook in codebooks.items():
        codebook.load_state_dict({name: tensors[f"{site}/{name}"] for name in codebook.state_dict()})
    return {"lm": lm, "codebooks": codebooks, "skip_first": config["skip_first"], "finetuned": config["finetuned"]}


def collect_codebook_tensors(codebooks: Mapping[str, probes.Codebook]) -> dict[str, Tensor]:
    """Return the codebooks' parameters and buffers, under their names in saved models and in checkpoints."""
    return {
        f"{site}/{name}": tensor
        for site, codebook in codebooks.items()
        for name, tensor in codebook.state_dict(keep_vars=True).items()
    }


def _matches_base(lm: hooks.LanguageModel, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether `lm` reproduces the stored reference output, or has the shapes of the stored weights."""
    if (expected := tensors.get("fingerprint")) is None:
        stored_shapes = {name: tensor.shape for name, tensor in tensors.items() if name.startswith("weights/")}
        return stored_shapes == {name: weight.shape for name, weight in _collect_weights(lm).items()}
    actual = _compute_reference_output(lm)
    return actual.shape == expected.shape and not (actual - expected).norm() > _MAX_RELATIVE_ERROR * expected.norm()


def _collect_weights(lm: hooks.LanguageModel) -> dict[str, Tensor]:
    return {f"weights/{name}": weight for name, weight in lm.model.named_parameters()}


def _compute_reference_output(lm: hooks.LanguageModel) -> Tensor:
    """Return the final hidden states on fixed tokens. Unlike a hash, they survive a change of device or precision."""
    return lm.read([list(range(2, 10))], "unembed.hook_in", at=slice(1, None), pool="concat")
