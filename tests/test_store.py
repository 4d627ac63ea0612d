import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kit import store
from tests.disk import limit_file_size


def test_atomic_write_keeps_previous_file_on_failure(tmp_path):
    store.write_text(tmp_path / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), store.atomic_write(tmp_path / "a.txt") as temporary_path:  # noqa: PT012
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_load_tensors_rejects_newer_format(tmp_path):
    store.save_tensors(tmp_path / "a", "Thing", 2, {}, {"x": torch.ones(1)})
    with pytest.raises(ValueError, match="upgrade kit"):
        store.load_tensors(tmp_path / "a", "Thing", 1)


@pytest.mark.parametrize("error_type", [PermissionError, KeyboardInterrupt])
def test_atomic_write_keeps_previous_directory_if_rename_fails(error_type, tmp_path, monkeypatch):
    def write_directory(text):
        with store.atomic_write(tmp_path / "model", overwrite=True) as temporary_path:
            store.write_text(temporary_path / "weights", text)

    def rename_unless_new(source, target):
        if source.name == "new" and Path(target).name == "model":
            raise error_type
        os.rename(source, target)

    write_directory("first")
    write_directory("second")
    monkeypatch.setattr(Path, "rename", rename_unless_new)
    monkeypatch.setattr(Path, "replace", rename_unless_new)
    with pytest.raises(error_type):
        write_directory("third")
    assert [(path.name, (path / "weights").read_text()) for path in tmp_path.iterdir()] == [("model", "second")]


def test_temporary_files_are_removed_only_after_their_process_ends(tmp_path):
    source = (
        "import sys; from kit import store\n"
        "with store.atomic_write(sys.argv[1]) as path: path.write_text('half'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", source, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        store.write_text(tmp_path / "b", "text")
        assert len(list(tmp_path.glob(".*/*"))) == 1
        writer.kill()
    store.write_text(tmp_path / "b", "text")
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_temporary_files_of_other_host_are_removed_after_timeout(tmp_path):
    recent, expired = tmp_path / ".kit-00000000-999999999-0000000a", tmp_path / ".kit-00000000-1-0000000b"
    recent.mkdir()
    expired.mkdir()
    os.utime(expired, (0, 0))
    store.remove_abandoned_files(tmp_path)
    assert list(tmp_path.iterdir()) == [recent]


@pytest.mark.parametrize(
    "save", [store.save_array, lambda path, values: store.save_tensors(path, "Thing", 1, {}, {"x": values})]
)
def test_full_disk_names_path_and_keeps_previous_file(save, tmp_path):
    store.write_text(tmp_path / "result", "old")
    with limit_file_size(300), pytest.raises(OSError, match=r"result .*Free some disk space"):
        save(tmp_path / "result", torch.zeros(200))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
