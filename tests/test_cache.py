import shutil

import numpy as np
import pytest

from kit import cache, store
from tests.disk import limit_file_size


def fail_computation(*args):
    raise AssertionError("The result was computed.")


def write_array(path):
    store.save_array(path, [1, 2])


def test_load_or_compute_computes_once():
    path = cache.get_cache_path("arrays", "key")
    assert cache.load_or_compute(path, write_array, np.load).tolist() == [1, 2]
    assert cache.load_or_compute(path, fail_computation, np.load).tolist() == [1, 2]


@pytest.mark.parametrize("byte_count", [0, 20, -8])
@pytest.mark.parametrize("suffix", [b"", bytes(8)])
def test_load_or_compute_replaces_corrupt_entry(byte_count, suffix, tmp_path):
    cache.load_or_compute(tmp_path / "entry.npy", write_array, np.load)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:byte_count] + suffix)
    assert cache.load_or_compute(tmp_path / "entry.npy", write_array, np.load).tolist() == [1, 2]
    assert list(tmp_path.iterdir()) == [entry]


def test_load_or_compute_uses_directory_published_concurrently(tmp_path):
    def write_directory(path):
        write_array(path / "value")

    def read_directory(path):
        return np.load(path / "value").tolist()

    def write_during_other_call(path):
        write_directory(path)
        cache.load_or_compute(tmp_path / "entry", write_directory, read_directory)

    assert cache.load_or_compute(tmp_path / "entry", write_during_other_call, read_directory) == [1, 2]
    assert len(list(tmp_path.iterdir())) == 1


def test_check_writable_rejects_size_past_free_space(tmp_path):
    with pytest.raises(OSError, match="bytes are needed"):
        cache.check_writable(tmp_path / "entry", 2 * shutil.disk_usage(tmp_path).total)


def test_unwritable_cache_raises_before_computing(tmp_path):
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "entry"  # root ignores permissions, but cannot write below a regular file
    with pytest.raises(OSError, match="KIT_CACHE"):
        cache.load_or_compute(path, fail_computation, np.load)
    with pytest.raises(OSError, match="KIT_CACHE"):
        cache.Journal(path).load_or_compute(["key"], fail_computation)


def test_journal_keeps_results_saved_before_interruption(tmp_path):
    def save_first_result(indices, save):
        save(indices[0], "first")
        raise KeyboardInterrupt

    def save_indices(indices, save):
        for index in indices:
            save(index, indices)

    with pytest.raises(KeyboardInterrupt):
        cache.Journal(tmp_path / "journal").load_or_compute(["a", "b"], save_first_result)
    assert cache.Journal(tmp_path / "journal").load_or_compute(["a", "b", "b"], save_indices) == ["first", [2], [2]]


def save_values(journal, values):
    keys = list(values)
    return journal.load_or_compute(keys, lambda indices, save: [save(index, values[keys[index]]) for index in indices])


@pytest.mark.parametrize("garbage", [bytes(50), b"\n" + bytes(50), b"\n\xff\xfe\x80", b"\n17", b'\n{"format": 1, "k'])
def test_journal_keeps_entries_around_corrupt_bytes(garbage, tmp_path):
    path = tmp_path / "journal"
    save_values(cache.Journal(path), {"a": 1})
    path.write_bytes(path.read_bytes() + garbage)
    save_values(cache.Journal(path), {"b": 2})
    assert cache.Journal(path).load_or_compute(["a", "b"], fail_computation) == [1, 2]


def test_journal_recomputes_altered_value(tmp_path):
    path = tmp_path / "journal"
    save_values(cache.Journal(path), {"a": 0.25})
    path.write_text(path.read_text().replace("0.25", "0.75"))
    assert save_values(cache.Journal(path), {"a": 0.25}) == [0.25]


def test_journal_reads_entries_appended_by_other_instance(tmp_path):
    first, second = cache.Journal(tmp_path / "journal"), cache.Journal(tmp_path / "journal")
    for key in "abc":
        save_values(first, {key: key})
        assert second.load_or_compute([key], fail_computation) == [key]


def test_journal_short_write_raises_and_is_retried_without_recomputing(tmp_path):
    journal, values = cache.Journal(tmp_path / "journal"), {"a": "first" * 40, "b": "second" * 40}
    with limit_file_size(400), pytest.raises(OSError, match=r"journal .*Free some disk space"):
        save_values(journal, values)
    assert cache.Journal(journal.path).load_or_compute(["a"], fail_computation) == [values["a"]]
    for reader in (journal, cache.Journal(journal.path)):
        assert reader.load_or_compute(["a", "b"], fail_computation) == list(values.values())
