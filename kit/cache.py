"""Load an expensive result from disk, or compute and store it.

`load_or_compute` is for a file or directory that can be rebuilt, so a corrupt entry is replaced. A `Journal` is for
many small results that may have been paid for, so it is only ever appended to.
"""

import errno
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from kit import hashing, store

_JOURNAL_FORMAT = 1
_JSON_DECODER = json.JSONDecoder()

type SaveCallback[T] = Callable[[int, T], None]


def get_cache_directory() -> Path:
    """Return the directory for downloads and intermediate results, which `KIT_CACHE` overrides."""
    return Path(os.environ.get("KIT_CACHE") or Path.home() / ".cache" / "interp-notebooks")


def get_cache_path(kind: str, *key: object) -> Path:
    """Return the path of a cache entry. `key` must contain everything that determines the entry."""
    return get_cache_directory() / kind / hashing.compute_hash([hashing.hash_package(), *key])


def load_or_compute[T](path: Path | None, write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Return the result of `read` on an entry, after calling `write` if the entry is missing or corrupt.

    Args:
        path: From `get_cache_path`; the entry's name is this one with a checksum of its content. None is for a result
            that no key determines, whose entry is deleted once it has been read.
        write: Computes the result and stores it at the given temporary path, as a file or a directory.
        read: Loads an entry.
    """
    for entry in sorted(path.parent.glob(f"{path.stem}-*")) if path else ():
        with suppress(OSError):  # another process has removed it
            if entry.stem.endswith(hashing.compute_checksum(entry)):
                return read(entry)
            with store.create_staging_directory(entry) as staging_directory:
                entry.rename(staging_directory / "corrupt")
    target_path = path or get_cache_directory() / "uncached"
    check_writable(target_path)
    with store.create_staging_directory(target_path) as staging_directory:
        write(temporary_path := staging_directory / target_path.name)
        if path is None:
            return read(temporary_path)
        entry = path.with_stem(f"{path.stem}-{hashing.compute_checksum(temporary_path)}")
        try:
            temporary_path.replace(entry)
        except OSError:
            if not entry.exists():  # otherwise another process has published the same content
                raise
    return read(entry)


def check_writable(path: Path, byte_count: int = 1) -> None:
    """Raise `OSError` unless `byte_count` bytes can be written to `path`, so that no result is computed and lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        store.remove_abandoned_files(path.parent)
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.write(b"0")
        usage = shutil.disk_usage(path.parent)
        if usage.total and usage.free < byte_count:  # some network file systems report no sizes
            raise OSError(errno.ENOSPC, f"{byte_count:,} bytes are needed, and the disk has {usage.free:,} free")
    except OSError as error:
        raise OSError(
            f"Cannot write to {path.parent} ({error.strerror}). Set KIT_CACHE or the given path to a writable one."
        ) from None


class Journal[T]:
    """An append-only JSON Lines file of values by key, which threads and processes may share.

    Args:
        path: The file, or None to keep the values in memory only.
    """

    def __init__(self, path: store.PathLike | None) -> None:
        self.path = None if path is None else Path(path)
        self._values: dict[str, T] = {}
        self._unwritten_lines: list[bytes] = []  # kept after a failed write, for the next call
        self._read_offset = 0
        self._lock = threading.Lock()
        self._read_new_lines()

    def load_or_compute(self, keys: Sequence[str], compute: Callable[[list[int], SaveCallback[T]], object]) -> list[T]:
        """Return the value of each key, computing those that the journal lacks.

        Args:
            keys: One per request. Equal keys are computed once.
            compute: Called as `compute(indices, save)` with the indices into `keys` that are missing, if any. It calls
                `save(index, value)` as each result arrives, from any thread, so that an interruption loses none.
        """
        with self._lock:
            self._write_lines()
            self._read_new_lines()
        if missing := {key: index for index, key in enumerate(keys) if key not in self._values}:
            if self.path is not None:
                check_writable(self.path)
                if self.path.exists() and not os.access(self.path, os.W_OK):
                    raise PermissionError(f"The journal {self.path} is read-only; make it writable.")
            compute(list(missing.values()), lambda index, value: self._append_entry(keys[index], value))
        return [self._values[key] for key in keys]

    def _append_entry(self, key: str, value: T) -> None:
        entry = {"format": _JOURNAL_FORMAT, "key": key, "value": value, "checksum": hashing.compute_hash([key, value])}
        with self._lock:
            self._values[key] = value
            if self.path is not None:
                self._unwritten_lines.append(f"\n{json.dumps(entry)}".encode())  # the newline ends a truncated line
                self._write_lines()

    def _write_lines(self) -> None:
        if self.path is None or not self._unwritten_lines:
            return
        content = b"".join(self._unwritten_lines)
        with store.translate_disk_errors(self.path), self.path.open("ab", buffering=0) as file:
            if file.write(content) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._unwritten_lines.clear()

    def _read_new_lines(self) -> None:
        """Load what any process has appended, from the last line that was read, which may have been incomplete."""
        if self.path is None or not self.path.exists():
            return
        with self.path.open("rb") as file:
            offset = file.seek(self._read_offset)
            for line in file:
                self._read_offset, offset = offset, offset + len(line)
                with suppress(json.JSONDecodeError):  # a truncated or corrupt line
                    self._load_entry(_JSON_DECODER.raw_decode(line.decode(errors="replace"))[0])

    def _load_entry(self, entry: object) -> None:
        if isinstance(entry, dict) and {"format", "key", "value"} <= entry.keys():
            store.check_format_version(self.path, entry["format"], _JOURNAL_FORMAT)
            if entry.get("checksum") in (None, hashing.compute_hash([entry["key"], entry["value"]])):
                self._values[entry["key"]] = entry["value"]
        elif self._read_offset == 0:  # a journal's first line is empty or an entry
            raise ValueError(f"{self.path} is not a journal: a line lacks format, key or value. Choose another path.")
