"""The life cycle of a run directory: its lock, its status, and the list of the files that its run wrote.

Run as a module, this is the watchdog that records a run as interrupted if its process is killed.
"""

import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import filelock

from kit import store
from kit.batch import audit, inputs

_FIXED_OUTPUTS = ("notebook.ipynb", "report.html", "metrics.json", "run.json")
_IDENTITY_FIELDS = ("notebook", "parameters", "parameter_literals", "code_hash")
_LOCK_NAME = ".kit-lock"
_LOCK_TIMEOUT_SECONDS = 1  # the watchdog of a run that was just killed holds the lock briefly
_RESERVE_NAME = ".kit-reserve"
_RESERVE_BYTES = 2**16  # freed when the run ends, so that its status can be recorded on a full disk


def read_record(directory: Path) -> store.JSONObject:
    """Return a run's run.json, or an empty dict if it has none that kit can have written."""
    with suppress(FileNotFoundError, ValueError):
        if isinstance(record := json.loads((directory / "run.json").read_bytes()), dict) and "format" in record:
            return record
    return {}


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock a run directory. The operating system releases the lock if this process is killed."""
    # Before run.json exists, a run can have written only hidden files: its lock, and a temporary run.json.
    names = [path.name for path in directory.glob("[!.]*")]
    if names and not read_record(directory):
        raise FileExistsError(f"{directory} holds other files and is not a run directory; choose another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / _LOCK_NAME).acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise FileExistsError(f"A run is in progress in {directory}; wait for it, or choose another --out.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                (directory / _LOCK_NAME).unlink()


def start_run(directory: Path, record: store.JSONObject, overwrite: bool, input_paths: Collection[Path]) -> None:
    """Write the `record` of a new run to a locked directory, after clearing or resuming the run that it holds.

    Args:
        directory: The run directory.
        record: The contents of run.json.
        overwrite: Whether to remove the earlier run's outputs. Otherwise that run must be the same one, unfinished.
            Its figures and tables are then removed, and its other outputs are kept, since they may be checkpoints.
        input_paths: The resolved paths that the new run's parameters name, which are never removed.
    """
    previous = read_record(directory)
    is_same_run = all(previous.get(field, record.get(field)) == record.get(field) for field in _IDENTITY_FIELDS)
    if previous and not overwrite and (previous.get("status", "finished") == "finished" or not is_same_run):
        raise FileExistsError(f"{directory} already holds a run; choose another --out, or pass --overwrite.")
    for name in _FIXED_OUTPUTS:
        if (directory / name).resolve() in input_paths:
            raise FileExistsError(f"A parameter names {directory / name}, an output; choose another --out.")
    names = [
        name
        for name in list_outputs(directory)
        if not any(map((directory / name).resolve().is_relative_to, input_paths))
    ]
    kept_names = [] if overwrite else [name for name in names if not name.startswith(("figures/", "tables/"))]
    if previous.get("status") == "finished":  # in case this process is killed while it removes the outputs
        store.update_json(directory / "run.json", {"status": "interrupted"})
    remove_outputs(directory, set(names) - set(kept_names))
    record = record | {"status": "running", "outputs": _hash_outputs(directory, kept_names)}
    store.write_text(directory / "run.json", json.dumps(record, indent=2, ensure_ascii=False) + "\n")
    (directory / audit.LOG_NAME).unlink(missing_ok=True)


def reserve_space(directory: Path) -> None:
    """Occupy the disk space that `end_run` needs. Random bytes cannot be compressed by the file system."""
    (directory / _RESERVE_NAME).write_bytes(os.urandom(_RESERVE_BYTES))


def end_run(directory: Path, outcome: store.JSONObject) -> None:
    """Add `outcome` and the lists of inputs and outputs to run.json."""
    (directory / _RESERVE_NAME).unlink(missing_ok=True)
    manifest = audit.export_manifest(audit.read_accesses(directory))
    entries = {"outputs": _hash_outputs(directory, list_outputs(directory))} | (
        {"inputs": manifest} if manifest else {}
    )
    store.update_json(directory / "run.json", outcome | entries)
    (directory / audit.LOG_NAME).unlink(missing_ok=True)


@contextmanager
def watch_run(directory: Path) -> Iterator[None]:
    """Start a watchdog process, which outlives this one only if this one is killed."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__, directory.absolute()],
        cwd=Path(store.__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def list_outputs(directory: Path) -> list[str]:
    """Return the relative paths of the files that the run's kernel wrote, except those edited after the run."""
    record = read_record(directory)
    if "outputs" not in record:
        return _infer_outputs(directory)
    logged = audit.read_accesses(directory)["output"]
    return [
        name
        for name, content_hash in sorted((record["outputs"] | logged).items())
        if name not in _FIXED_OUTPUTS
        and not (Path(name).is_absolute() or ".." in Path(name).parts)
        and (directory / name).is_file()
        and (name in logged or inputs.hash_path(directory / name) == content_hash)
    ]


def remove_outputs(directory: Path, names: Collection[str]) -> None:
    """Delete the files `names`, the directories that this empties, and the run's notebook, report and metrics."""
    for name in (*names, *_FIXED_OUTPUTS[:-1]):
        (directory / name).unlink(missing_ok=True)
        with suppress(OSError):  # a directory that is not empty
            for parent in Path(name).parents[:-1]:
                (directory / parent).rmdir()


def _hash_outputs(directory: Path, names: Collection[str]) -> dict[str, str]:
    return {name: inputs.hash_path(directory / name) for name in names}


def _infer_outputs(directory: Path) -> list[str]:
    """For a run.json without `outputs`, return the result files whose modification time lies within the execution."""
    with suppress(OSError, ValueError, KeyError):
        document = json.loads((directory / "notebook.ipynb").read_bytes())
        timings = [node["metadata"].get("papermill", {}) for node in (document, *document["cells"])]
        times = [timing.get(field) for timing in timings for field in ("start_time", "end_time")]
        timestamps = [datetime.fromisoformat(time).timestamp() for time in filter(None, times)]
        start, end = int(min(timestamps)), max(timestamps)  # archives may round modification times down to seconds
        return [
            name
            for name, path in inputs.list_files(directory).items()
            if name.startswith(("figures/", "tables/", "artifacts/")) and start <= path.stat().st_mtime <= end
        ]
    return []


if __name__ == "__main__":
    sys.stdin.read()  # returns when the process that runs the notebook has died
    if read_record(run_directory := Path(sys.argv[1])):
        with lock_directory(run_directory):
            if read_record(run_directory)["status"] == "running":
                end_run(run_directory, {"status": "interrupted"})
