"""Find the files and directories that parameters name, and identify their content."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kit import hashing

MAX_HASHED_BYTES = 500 * 10**6  # a larger input is identified by sizes and modification times, and is not staged


class InputChangedError(RuntimeError):
    """An input changed during a sweep, so its runs would not be comparable. The argument is the input's name."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} changed during the sweep. Repeat the command to run it with the current version. "
            "If the notebook itself writes there, make it write to run.folder."
        )


class Input:
    """A file or directory, as it was when this object was created. `content_hash` is a stored format."""

    def __init__(self, value: str) -> None:
        self.value = value
        self.path = Path(os.path.expanduser(value))
        self._stats = self.read_stats()
        self.is_large = sum(size for size, _, _ in self._stats.values()) > MAX_HASHED_BYTES
        signatures = [
            (name, (size, mtime) if self.is_large else hashing.hash_file(self.path / name))
            for name, (size, mtime, _) in self._stats.items()
        ]
        self.content_hash = hashing.compute_hash(signatures)

    def read_stats(self) -> dict[str, tuple[int, int, int]]:
        """Return each file's current size, mtime and ctime. They reveal even an edit that was undone."""
        stats = {name: path.stat() for name, path in list_files(self.path).items()}
        return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}

    def has_changed(self) -> bool:
        """Return whether the content differs from `content_hash`."""
        return self.read_stats() != self._stats and hash_path(self.path) != self.content_hash


def hash_path(path: Path) -> str:
    """Return the `content_hash` of a file or directory. A missing one has that of an empty directory."""
    return Input(str(path.absolute())).content_hash


def find_input_paths(value: object, output_directory: Path) -> Iterator[str]:
    """Yield the strings nested in `value` that are existing paths, except those that contain `output_directory`."""
    for string in list_strings(value):
        path = Path(os.path.expanduser(string))
        if os.path.exists(path) and not output_directory.resolve().is_relative_to(path.resolve()):
            yield string


def list_strings(value: object) -> list[str]:
    """Return the strings nested in `value`, except punctuation such as "." or "/", which is not meant as a path."""
    if isinstance(value, dict | list | tuple):
        return [
            string for item in (value.values() if isinstance(value, dict) else value) for string in list_strings(item)
        ]
    return [value] if isinstance(value, str) and re.search(r"\w", value) else []


def list_files(root: Path) -> dict[str, Path]:
    """Return the files under `root`, sorted, by relative POSIX path. If `root` is a file, its key is "."."""
    return {path.relative_to(root).as_posix(): path for path in _walk_files(root, ())}


def _walk_files(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Follow symbolic links, except those that lead back to one of `ancestors`. Skip Python's bytecode caches."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.name != "__pycache__":
        target = path.resolve()
        if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
            for child in sorted(path.iterdir()):
                yield from _walk_files(child, (*ancestors, target))
