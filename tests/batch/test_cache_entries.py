import os
import re
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from kit import cache, store
from kit.batch import cache_entries, inputs
from kit.batch.cli import main

ENTRIES = {
    "index": "indexes/0123456789abcdef-00112233aabbccdd/codes.npy",
    "old encoding": "encodings/0123456789abcdef.npy",
    "encoding": "encodings/fedcba9876543210.npy",
    "download": "downloads/wikidata/numprop_P569.quantile_9.sample_0.dev.jsonl",
    "old journal": "journals/0123456789abcdef.jsonl",
}
OTHER_FILES = ["notes.txt", "project/0123456789abcdef", "indexes/mine.npy", "downloads/wikidata/mine.jsonl"]


@pytest.fixture(autouse=True)
def _fill_cache():
    for name in (*ENTRIES.values(), *OTHER_FILES):
        store.write_text(cache.get_cache_directory() / name, "x" * 200_000)
    for label in ("old encoding", "old journal"):
        os.utime(cache.get_cache_directory() / ENTRIES[label], (0, time.time() - 10 * 86_400))


def test_cache_lists_count_and_size_by_kind():
    output = " ".join(CliRunner().invoke(main, ["cache"]).output.split())
    for line in ("encodings 2 entries, 0.4 MB", "indexes 1 entry, 0.2 MB", "journals 1 entry, 0.2 MB (paid answers)"):
        assert line in output


@pytest.mark.parametrize(
    ("arguments", "removed"),
    [
        ([], []),
        (["project"], []),
        (["--all"], ["index", "old encoding", "encoding", "download"]),
        (["--older-than", "7"], ["old encoding"]),
        (["indexes", "downloads"], ["index", "download"]),
        (["journals"], ["old journal"]),
        (["journals", "--older-than", "11"], []),
    ],
)
def test_prune_removes_only_selected_entries(arguments, removed):
    CliRunner().invoke(main, ["cache", "prune", *arguments])
    kept = [name for label, name in ENTRIES.items() if label not in removed]
    assert set(inputs.list_files(cache.get_cache_directory())) == {*kept, *OTHER_FILES}


def test_kinds_include_every_cache_directory_in_source():
    source = "".join(path.read_text() for path in Path(cache.__file__).parent.rglob("*.py"))
    kinds = set(re.findall(r'(?:get_cache_path\(\s*|get_cache_directory\(\) / )"(\w+)"', source))
    assert kinds - {"uncached"} == set(cache_entries.KINDS)  # an uncached result exists only as a temporary file
