import errno
import json
import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import pytest

from kit.batch import directories, inputs, snapshots
from kit.batch.execute import RunFailedError, run_notebook
from tests.batch.test_sweeps import wait_until

SETUP = "import os, pathlib, time\nout = pathlib.Path(os.environ['KIT_RUN_DIR'])"


def write_files(directory, *names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(name)


def list_results(directory):
    """Return the files in the subdirectories of a run."""
    return {name for name in inputs.list_files(Path(directory)) if "/" in name and not name.startswith("inputs/")}


def read_status():
    return directories.read_record(Path("out")).get("status")


@pytest.mark.slow
def test_overwrite_removes_only_unedited_outputs_that_are_not_inputs(write_notebook):
    source = """
from kit import store
if not data:
    for name in ("tables/old.csv", "tables/edited.csv", "artifacts/reused.txt", "extra/old.txt"):
        store.write_text(out / name, "first")
    with store.atomic_write(out / "artifacts" / "model") as directory:
        directory.mkdir()
        (directory / "config.json").touch()
    os.system(f"echo by another process > {out}/tables/concurrent.csv")
"""
    write_notebook("data = ''", SETUP, source)
    run_notebook("study", out="out")
    write_files("out", "tables/edited.csv", "figures/poster.svg", "artifacts/model/notes.txt")
    with pytest.raises(FileExistsError, match="A parameter names"):
        run_notebook("study", {"data": "out/metrics.json"}, out="out", overwrite=True)
    run_notebook("study", {"data": "out/artifacts/reused.txt"}, out="out", overwrite=True)
    assert list_results("out") == {
        "tables/edited.csv",
        "tables/concurrent.csv",
        "figures/poster.svg",
        "artifacts/model/notes.txt",
        "artifacts/reused.txt",
    }
    assert not Path("out/extra").exists()


@pytest.mark.parametrize("status", ["finished", "running"])
def test_overwrite_without_manifest_removes_files_written_during_execution(tmp_path, status):
    start, end = (datetime.fromtimestamp(seconds, UTC).isoformat() for seconds in (1000, 2000))
    cell = nbformat.v4.new_code_cell(metadata={"papermill": {"start_time": start, "end_time": end}})
    timing = {"start_time": start, "end_time": end if status == "finished" else None}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata={"papermill": timing}), tmp_path / "notebook.ipynb")
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "status": status}))
    modification_times = {
        "tables/own.csv": 1500,
        "artifacts/a/own.bin": 1999,
        "tables/moved.csv": 5,
        "figures/new.png": 2001,
    }
    for name, seconds in modification_times.items():
        write_files(tmp_path, name)
        os.utime(tmp_path / name, (seconds, seconds))
    directories.start_run(tmp_path, {"format": 1}, overwrite=True, input_paths=())
    assert list_results(tmp_path) == {"tables/moved.csv", "figures/new.png"}


def test_overwrite_removes_logged_outputs_of_run_that_never_recorded_its_end(tmp_path):
    directories.start_run(tmp_path, {"format": 1}, overwrite=False, input_paths=())
    arguments = (str(tmp_path), [], None, ("", snapshots.build_manifest()))
    script = f"from kit.batch import audit; audit.AccessLogger{arguments!r}; open('tables/own.csv', 'w')"
    write_files(tmp_path, "tables/other.csv")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    directories.start_run(tmp_path, {"format": 1}, overwrite=True, input_paths=())
    assert list_results(tmp_path) == {"tables/other.csv"}


@pytest.mark.slow
def test_live_run_is_locked_and_killed_run_resumes(write_notebook):
    source = """
if not (out / "checkpoint.txt").exists():
    (out / "tables").mkdir()
    (out / "tables" / "partial.csv").touch()
    (out / "checkpoint.txt").touch()
    time.sleep(120)
"""
    write_notebook("seed = 0", SETUP, source)
    with subprocess.Popen([sys.executable, "-m", "kit", "run", "study", "--out", "out"]) as process:
        try:
            wait_until(Path("out/checkpoint.txt").exists)
            with pytest.raises(FileExistsError, match="in progress"):
                run_notebook("study", out="out", overwrite=True)
            assert read_status() == "running"
        finally:
            process.kill()
    wait_until(lambda: read_status() == "interrupted", timeout=20)
    write_files("out", "tables/labels.csv")
    with pytest.raises(FileExistsError, match="already holds a run"):
        run_notebook("study", {"seed": 1}, out="out")
    run_notebook("study", out="out")
    assert (read_status(), list_results("out")) == ("finished", {"tables/labels.csv"})
    assert list(directories.read_record(Path("out"))["outputs"]) == ["checkpoint.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise SystemExit(0)", r"called exit\(0\)"),
        ("quit()", r"called exit\(\)"),
        ("%misspelt", "`%misspelt` not found"),
    ],
)
def test_run_that_stops_early_fails_with_cause_under_long_tmpdir(
    write_notebook, tmp_path, monkeypatch, source, message
):
    (tmp_path / ("t" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("t" * 110)))
    write_notebook("seed = 0", source, "print('unreachable')")
    with pytest.raises(RunFailedError, match=message):
        run_notebook("study", out="out")
    assert read_status() == "failed"
    assert nbformat.read("out/notebook.ipynb", 4).cells[-1].execution_count is None


@pytest.mark.slow
def test_full_disk_leaves_valid_files_and_clear_error(write_notebook, monkeypatch):
    write_text = Path.write_text

    def write_until_full(path, text, **options):
        write_text(path, text[:50_000], **options)
        if len(text) > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_notebook("seed = 0", "print('small')", "print('large' * 20_000)")
    monkeypatch.setattr(Path, "write_text", write_until_full)
    with pytest.raises(RunFailedError, match=r"Cannot write out \(No space left on device\)"):
        run_notebook("study", out="out")
    assert read_status() == "failed"
    assert nbformat.read("out/notebook.ipynb", 4).cells[1].outputs[0].text == "small\n"
    assert not list(Path("out").glob(".*"))
