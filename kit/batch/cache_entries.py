"""List the entries of kit's cache. Other files in the cache directory are not entries, so they are never pruned."""

import json
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kit import cache, store
from kit.batch import inputs

PAID_KIND = "journals"
REBUILDABLE_KINDS = (
    "answers",
    "codebooks",
    "downloads",
    "encodings",
    "hypothesis_only",
    "indexes",
    "references",
    "training",
)
KINDS = (*REBUILDABLE_KINDS, PAID_KIND)

_ENTRY_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16})?(\.(jsonl|npy))?")  # a key, and perhaps a checksum
_SECONDS_PER_DAY = 86_400


class Entry(NamedTuple):
    """A file or directory that kit wrote to its cache."""

    path: Path
    byte_count: int
    age_days: float  # since it was last written


def list_entries(kind: str) -> list[Entry]:
    """Return the entries of one of `KINDS`."""
    directory = cache.get_cache_directory() / kind
    if kind == "downloads":
        pinned = json.loads((store.get_bundled_directory("data") / "downloads.json").read_bytes())
        paths = [directory / group / name for group, source in pinned.items() for name in source.get("sha256", {})]
    else:
        paths = [path for path in sorted(directory.glob("*")) if _ENTRY_NAME.fullmatch(path.name)]
    return [_describe_entry(path) for path in paths if path.exists() and not path.is_symlink()]


def prune_entries(kinds: Collection[str], min_age_days: float) -> list[Entry]:
    """Remove and return the entries of `kinds` that are old enough. Temporary files of killed processes go too."""
    entries = [entry for kind in kinds for entry in list_entries(kind) if entry.age_days >= min_age_days]
    for entry in entries:
        store.remove_path(entry.path)
    for directory in filter(Path.is_dir, (cache.get_cache_directory() / name for name in ("", *kinds))):
        store.remove_abandoned_files(directory)
    return entries


def _describe_entry(path: Path) -> Entry:
    stats = [file.stat() for file in inputs.list_files(path).values()]
    modification_time = max(stat.st_mtime for stat in (path.stat(), *stats))
    age_days = max(0, time.time() - modification_time) / _SECONDS_PER_DAY
    return Entry(path, sum(stat.st_size for stat in stats), age_days)
