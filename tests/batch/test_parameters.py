import json
from pathlib import Path

import nbformat
import numpy as np
import pytest
from click.testing import CliRunner

import kit
from kit.batch import kernels
from kit.batch.cli import main
from kit.batch.execute import run_notebook
from kit.batch.grids import expand_grid
from kit.batch.literals import Text
from kit.batch.notebooks import find_notebook

PARAMETERS = """
items = []
columns: list[str] = []
options = {}
span = (0, 1)
flag = False
anything = None
scale: float = 1
"""
REPORT_VALUES = "import pathlib\npathlib.Path('received.txt').write_text(repr([items, options, span, anything, scale]))"
CASES = [
    ("items", "[on, Off, 007, 1:05, 2024-03-09]", ["on", "Off", "007", "1:05", "2024-03-09"]),
    ("items", "[2e-5, -4, true, None]", [2e-5, -4, True, None]),
    ("items", "[word, '12', [3E2, n]]", ["word", "12", [300.0, "n"]]),
    ("columns", "[1990, 1.10, true]", ["1990", "1.10", "true"]),
    ("options", "{decay: 5e-4, 2: no}", {"decay": 5e-4, 2: "no"}),
    ("span", "[4, 9]", (4, 9)),
    ("flag", "yes", True),
    ("anything", "'12'", "12"),
    ("anything", "00", "00"),
    ("scale", "3e-2", 0.03),
]  # fmt: skip


@pytest.mark.parametrize(("name", "text", "expected"), CASES)
def test_command_line_grid_and_preset_give_same_value(write_notebook, name, text, expected):
    write_notebook(PARAMETERS)
    Path("study.yaml").write_text(f"example:\n  {name}: {text}")
    Path("grid.yaml").write_text(f"{name}: [{text}]")
    notebook = find_notebook("study")
    from_command_line = notebook.resolve_overrides(None, {name: Text(text)})
    for values in (from_command_line, notebook.resolve_overrides("example", {}), *expand_grid(notebook, "grid.yaml")):
        assert repr(values) == repr({name: expected})


def test_python_values_keep_their_types(write_notebook):
    write_notebook(PARAMETERS)
    points = expand_grid(find_notebook("study"), {"anything": ["12", "None", [np.float64(0.5), Path("a")]]})
    assert repr([point["anything"] for point in points]) == "['12', 'None', [0.5, 'a']]"


@pytest.mark.parametrize(
    ("parameters", "values", "message"),
    [
        ("limit = 1.0", {"limit": float("inf")}, "'limit' must consist of"),
        ("items = []", {"items": [{1, 2}]}, "'items' must consist of"),
        ("count = 1\ncount += 1", {}, "must hold only literals"),
    ],
)
def test_run_rejects_value_that_cannot_be_recorded(write_notebook, parameters, values, message):
    write_notebook(parameters)
    with pytest.raises(ValueError, match=message):
        run_notebook("study", values, out="out")
    assert not Path("out").exists()


def test_executed_notebook_is_parsed_with_its_own_values(write_notebook):
    write_notebook(PARAMETERS)
    document = kernels.prepare_document(Path("study.ipynb").read_bytes(), {"span": (5, 6), "flag": True})
    nbformat.write(document, "executed.ipynb")
    notebook = find_notebook("executed")
    assert notebook.defaults["span"] == (5, 6)
    assert notebook.resolve_overrides(None, {"flag": Text("false")}) == {"span": (5, 6), "flag": False}


@pytest.mark.slow
def test_kernel_receives_recorded_values_in_run_rerun_and_sweep(write_notebook):
    write_notebook(PARAMETERS, REPORT_VALUES)
    arguments = ["-p", "span", "(7, 8)", "-p", "options", "{3: (1,)}", "-p", "anything", "'5'"]
    assert CliRunner().invoke(main, ["run", "study", "--out", "first", *arguments]).exit_code == 0
    assert Path("received.txt").read_text() == "[[], {3: (1,)}, (7, 8), '5', 1]"

    run_notebook("first/notebook.ipynb", {"items": [1e-7]}, out="second")
    assert Path("received.txt").read_text() == "[[1e-07], {3: (1,)}, (7, 8), '5', 1]"
    record = json.loads(Path("second/run.json").read_text())
    assert (record["parameters"]["span"], record["parameters"]["anything"]) == ([7, 8], "5")
    assert record["parameter_literals"] == {"options": "{3: (1,)}", "span": "(7, 8)"}

    table = kit.sweep("first/notebook.ipynb", {"items": [[(1, 2)], [[1, 2]]]}, "sweep", workers=1)
    assert table.status.tolist() == ["finished", "finished"]
    assert Path("received.txt").read_text() == "[[[1, 2]], {3: (1,)}, (7, 8), '5', 1]"
