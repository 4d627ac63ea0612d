"""Time a case in a notebook and from the command line, and measure the overhead of the commands themselves."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import pandas as pd

BIN_DIRECTORY = Path(sys.executable).parent
REPOSITORY_ROOT = Path(__file__).parents[2]
KIT_COMMAND = ["kit", "run", "job.ipynb"]
PAPERMILL_COMMAND = ["papermill", "job.ipynb", "out.ipynb"]
CELL_TEMPLATE = """
import time
from tests.benchmarks.__main__ import CASES
comparison = CASES[{case_name!r}].build_comparison({model_name!r}, {large})
function = comparison.run_kit if {peer_name!r} is None else comparison.peer_factories[{peer_name!r}]()
start = time.perf_counter()
function()
print(time.perf_counter() - start, file=open("seconds", "w"), flush=True)
"""


def time_command(command, directory, cell_source=""):
    """Write job.ipynb with `cell_source` to `directory`, run `command` there, and return its duration in seconds."""
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = [
        nbformat.v4.new_code_cell("seed = 0", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(cell_source),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), Path(directory, "job.ipynb"))
    overrides = {"PYTHONPATH": str(REPOSITORY_ROOT), "TQDM_DISABLE": "1", "KIT_CACHE": f"{directory}/cache"}
    program, *arguments = command
    start = time.perf_counter()
    subprocess.run(
        [BIN_DIRECTORY / program, *arguments],
        cwd=directory,
        env=os.environ | overrides,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


def measure_ratios(case_name, model_name, large, peer_name):
    """Return the peer's time divided by kit's, for the cell in a new kernel and for the whole command.

    kit's side runs under `kit run`, and the peer's under `papermill`.
    """

    def time_notebook(command, peer_name):
        cell_source = CELL_TEMPLATE.format(case_name=case_name, model_name=model_name, large=large, peer_name=peer_name)
        with tempfile.TemporaryDirectory() as directory:
            command_seconds = time_command(command, directory, cell_source)
            cell_seconds = float(Path(directory, "seconds").read_text())
        return {"notebook": cell_seconds, "command": command_seconds}

    kit_seconds = time_notebook(KIT_COMMAND, peer_name=None)
    peer_seconds = time_notebook(PAPERMILL_COMMAND, peer_name)
    return {column: peer_seconds[column] / kit_seconds[column] for column in kit_seconds}


def measure_commands(run_count=6):
    """Return each command's seconds on an empty notebook: the minimum of three calls, or the mean run of one sweep."""
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "grid.yaml").write_text(json.dumps({"seed": list(range(run_count))}))
        for command in (["kit", "--help"], KIT_COMMAND, PAPERMILL_COMMAND):
            seconds[" ".join(command)] = min(time_command(command, directory) for _ in range(3))
        sweep_command = ["kit", "sweep", "job.ipynb", "--grid", "grid.yaml", "--out", "sweep", "--workers", "1"]
        seconds[f"kit sweep, for each of {run_count} runs"] = time_command(sweep_command, directory) / run_count
    return pd.Series(seconds, name="seconds").rename_axis("on an empty notebook").to_frame()
