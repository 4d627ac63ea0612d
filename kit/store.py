"""File formats and locations: atomic writes, JSON, tensors, run directories and bundled files."""

import errno
import io
import json
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

__all__ = ["file_name"]

RUN_FORMAT = 1
RUN_DIRECTORY_VARIABLE = "KIT_RUN_DIR"
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STAGING_NAME = re.compile(r"\.kit-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}")
_STAGING_TIMEOUT_SECONDS = 24 * 3600  # without a write, after which a process on another host is presumed dead

type PathLike = str | os.PathLike[str]
type JSONObject = dict[str, Any]


@contextmanager
def atomic_write(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that replaces `path` only if the block succeeds.

    A non-empty directory is replaced only with `overwrite`, and otherwise raises `FileExistsError`.
    """
    path = Path(path)
    _check_replaceable(path, overwrite)
    backup_path = path.with_name(f"{path.name[:50]}.previous-{secrets.token_hex(4)}")
    with create_staging_directory(path) as staging_directory:
        temporary_path = staging_directory / f"new{path.suffix}"
        yield temporary_path
        if not (path.is_dir() and temporary_path.is_dir()):
            temporary_path.replace(path)
            return
        _check_replaceable(path, overwrite)  # another process may have written it in the meantime
        try:
            path.rename(backup_path)  # outside the staging directory, so that it survives if this process is killed
            temporary_path.rename(path)
        finally:
            if backup_path.exists():
                backup_path.rename(path if temporary_path.exists() else staging_directory / "previous")


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory beside `path`, after removing those that killed processes left there."""
    directory = path.parent / f".kit-{_get_host_id()}-{os.getpid()}-{secrets.token_hex(4)}"
    try:
        with translate_disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned_files(path.parent)
            directory.mkdir()
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the staging directories in `directory` whose processes have ended."""
    for match in filter(None, map(_STAGING_NAME.fullmatch, os.listdir(directory))):
        path = directory / match[0]
        with suppress(OSError):  # another process is removing it, or another user owns it
            if match["host"] == _get_host_id():
                is_abandoned = not psutil.pid_exists(int(match["pid"]))
            else:
                last_write_time = max(entry.stat().st_mtime for entry in [path, *path.rglob("*")])
                is_abandoned = time.time() - last_write_time > _STAGING_TIMEOUT_SECONDS
            if is_abandoned:
                shutil.rmtree(path)


@contextmanager
def translate_disk_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` that names `path` if the block fails for lack of disk space."""
    try:
        yield
    except Exception as error:  # safetensors and tokenizers raise their own types, with the system's message
        for code in _DISK_FULL_ERRORS:
            if (reason := os.strerror(code)) in str(error):
                advice = "Free some disk space, or set KIT_CACHE or the given path to another disk."
                raise OSError(code, f"Cannot write {path} ({reason}). {advice}") from None
        raise


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_json(path: Path) -> JSONObject:
    """Return the JSON object at `path`, or an empty one if there is no such file."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def update_json(path: Path, entries: Mapping[str, object]) -> None:
    """Merge `entries` into the JSON object at `path`."""
    write_text(path, json.dumps(read_json(path) | dict(entries), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def save_tensors(
    path: PathLike, kind: str, version: int, config: Mapping[str, object], tensors: Mapping[str, "Tensor | ArrayLike"]
) -> None:
    """Write `tensors` and their JSON `config` as one safetensors file, so that the two cannot disagree."""
    import torch
    from safetensors.torch import save_file

    header = json.dumps({"kind": kind, "version": version, "config": dict(config)}, default=lambda value: value.item())
    copies = {name: torch.as_tensor(value).detach().cpu().contiguous().clone() for name, value in tensors.items()}
    with atomic_write(path) as temporary_path:
        save_file(copies, temporary_path, metadata={"kit": header})


def load_tensors(path: PathLike, kind: str, version: int) -> tuple[JSONObject, dict[str, "Tensor"]]:
    """Return the config and tensors that `save_tensors` wrote, after checking their `kind` and format `version`."""
    from safetensors import SafetensorError, safe_open

    try:
        with open(path, "rb"), safe_open(path, "pt") as file:  # a run records only the inputs that Python opens
            header = json.loads((file.metadata() or {}).get("kit", "{}"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}).") from None
    if header.get("kind") != kind:
        raise ValueError(f"{path} holds {header.get('kind', 'no kit object')}, not {kind}.")
    check_format_version(path, header["version"], version)
    return header["config"], tensors


def check_format_version(path: PathLike | None, version: int, max_version: int) -> None:
    """Raise `ValueError` if a later release wrote the file at `path`."""
    if version > max_version:
        raise ValueError(f"{path} has format {version}, and this kit reads up to {max_version}: upgrade kit.")


def save_array(path: PathLike, values: "ArrayLike") -> None:
    """Write a .npy file that loads without pickle. An array of objects is stored as strings."""
    import numpy as np

    array = np.asarray(values)
    buffer = io.BytesIO()  # given a real file, NumPy does not report the cause of a short write
    np.save(buffer, array.astype(str) if array.dtype == object else array, allow_pickle=False)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())  # Python 3.12 crashes if a traceback holds `getbuffer()`


def file_name(name: str) -> str:
    """Make a name from the user's data safe to use as a file name.

    Args:
        name: Any text, such as a column's header.

    Returns:
        `name`, with `_` in place of each path separator, wildcard and control character.
    """
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name)


def generate_run_path(name: str) -> Path:
    """Return a unique path under `runs/` for a run of the notebook `name`."""
    return Path("runs") / f"{name.replace('/', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def get_bundled_directory(name: str) -> Path:
    """Return the `data` or `notebooks` directory: inside the package in a wheel, and beside it in a checkout."""
    package_directory = Path(__file__).parent
    wheel_directory = package_directory / "_bundled" / name
    return wheel_directory if wheel_directory.is_dir() else package_directory.parent / name


def _get_host_id() -> str:
    """Identify the scope of process ids: the host and, on Linux, its PID namespace."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""
    return f"{zlib.crc32((platform.node() + namespace).encode()):08x}"


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if not overwrite and path.is_dir() and any(path.iterdir()):
        raise FileExistsError(f"{path} is a directory that holds files; choose another path.")
