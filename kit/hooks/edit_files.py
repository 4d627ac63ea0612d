"""The file format of a saved edit: one safetensors file, whose config has the edit's class and fields as JSON.

A value that JSON lacks, such as a tensor or a slice, is an object with its "$type" and the "$value" to rebuild it from.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kit import store
from kit.hooks.positions import Span

_FORMAT = 1


def write_edit_fields(path: store.PathLike, fields: Mapping[str, object]) -> None:
    """Write the fields of an edit, with their arrays as tensors."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: object) -> object:
        if isinstance(value, slice | range):
            return {"$type": type(value).__name__, "$value": [value.start, value.stop, value.step]}
        if isinstance(value, Span):
            return {"$type": "Span", "$value": vars(value)}
        if not hasattr(value, "__array__"):
            raise TypeError(f"An edit cannot be saved with a {type(value).__name__} in it; use a list or an array.")
        array = value if isinstance(value, Tensor) else np.array(value)
        if isinstance(array, np.ndarray) and (array.ndim == 0 or array.dtype.kind not in "biuf"):
            return array.tolist()
        name = str(len(tensors))
        tensors[name] = torch.as_tensor(array)
        return {"$type": "tensor", "$value": name}

    store.save_tensors(path, "Edit", _FORMAT, {"fields": json.dumps(fields, default=encode_value)}, tensors)


def read_edit_fields(path: store.PathLike) -> store.JSONObject:
    """Return the fields that `write_edit_fields` wrote, with tensors on the CPU."""
    config, tensors = store.load_tensors(path, "Edit", _FORMAT)

    def decode_object(entries: dict[str, Any]) -> object:
        match entries:
            case {"$type": "tensor", "$value": name}:
                return tensors[name]
            case {"$type": "slice" | "range" as kind, "$value": bounds}:
                return slice(*bounds) if kind == "slice" else range(*bounds)
            case {"$type": "Span", "$value": span}:
                return Span(**span | {name: tuple(span[name]) for name in ("chars", "window") if span[name]})
        return entries

    return json.loads(config["fields"], object_hook=decode_object)
