"""Stable hashes of values, files and tensors.

Stored checkpoints, sweeps and endpoint journals are keyed by these hashes, so their definitions are a stored format.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    from torch import Tensor

_CHECKSUM_ROW_BYTES = 4096

_hashes_by_checksum: dict[str, str] = {}  # of tensors on accelerators


def compute_hash(value: object) -> str:
    """Return 16 hexadecimal digits for a JSON-serialisable `value`, which may contain arrays and tensors."""
    serialized = json.dumps(value, sort_keys=True, default=_hash_array)
    return hashlib.sha256(serialized.encode()).hexdigest()[:16]


def hash_file(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 digest of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def hash_package() -> str:
    """Return a hash of kit's Python source, which is the same wherever it is installed."""
    root = Path(__file__).parent
    paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
    # Jupyter keeps copies in .ipynb_checkpoints, and an editor's lock file is a dangling link whose name has a dot.
    return compute_hash({name: hash_file(path) for name, path in paths.items() if "/." not in f"/{name}"})


def compute_checksum(path: Path) -> str:
    """Return a fast hash of the bytes of a file, or of the files in a directory, which detects corruption."""
    hasher = xxhash.xxh3_64()
    for file_path in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with file_path.open("rb") as file:
            while chunk := file.read(2**20):
                hasher.update(chunk)
    return hasher.hexdigest()


def hash_tensors(tensors: Iterable["Tensor"]) -> str:
    """Return a fast hash of a sequence of tensors, which is the same on every device.

    Every call reads all the bytes, since writes through `.data`, NumPy or a fused optimiser leave no other trace.
    """
    return compute_hash([[str(tensor.dtype), tensor.shape, _hash_tensor(tensor)] for tensor in tensors])


def _hash_tensor(tensor: "Tensor") -> str:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised subclass, whose data is in inner tensors
        return hash_tensors(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return _hash_on_host(tensor) if tensor.is_cpu else _hash_on_accelerator(tensor)


def _hash_on_host(tensor: "Tensor") -> str:
    return xxhash.xxh3_128_hexdigest(_view_bytes(tensor).cpu().numpy().data)


def _hash_on_accelerator(tensor: "Tensor") -> str:
    """Return `_hash_on_host(tensor)`, and copy the tensor to the host only if its row and column sums are new."""
    import torch

    raw_bytes = _view_bytes(tensor)
    padding = raw_bytes.new_zeros(-len(raw_bytes) % _CHECKSUM_ROW_BYTES)
    words = torch.cat([raw_bytes, padding]).view(-1, _CHECKSUM_ROW_BYTES).view(torch.int64)
    checksum = f"{len(raw_bytes)}:{_hash_on_host(torch.cat([words.sum(0), words.sum(1)]))}"
    if checksum not in _hashes_by_checksum:
        _hashes_by_checksum[checksum] = _hash_on_host(tensor)
    return _hashes_by_checksum[checksum]


def _hash_array(array: object) -> object:
    import torch

    tensor = torch.as_tensor(array).cpu()
    return [str(tensor.dtype), tensor.shape, hashlib.sha256(_view_bytes(tensor).numpy().data).hexdigest()]


def _view_bytes(tensor: "Tensor") -> "Tensor":
    import torch

    return tensor.detach().contiguous().flatten().view(torch.uint8)


hash_package()  # on import, so that a later edit to the source is not taken for the code that is running
