"""Properties of the notebooks that nbval does not check, and mutation tests of nbval itself."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import papermill
import pytest

import kit
from kit import store
from kit.batch.notebooks import list_bundled_notebooks
from kit.batch.report import render_markdown
from kit.scorers import Verdict
from kit.views import Chart
from scripts.stamp import build_install_cell
from tests.notebooks.in_process import execute_preset

NOTEBOOKS = list_bundled_notebooks()
parametrize_notebooks = pytest.mark.parametrize("notebook", NOTEBOOKS.values(), ids=NOTEBOOKS)
ROOT = store.get_bundled_directory("notebooks").parent


def get_tagged_cells(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell["metadata"].get("tags", [])]


@parametrize_notebooks
def test_notebook_is_executed_in_order_and_has_checked_cells(notebook):
    code_cells = [cell for cell in notebook.cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code_cells] == list(range(1, len(code_cells) + 1))
    assert {tag for cell in code_cells for tag in cell["metadata"].get("tags", [])} == {
        "install",
        "parameters",
        "nbval-check-output",
    }
    assert len(get_tagged_cells(notebook, "nbval-check-output")) >= 2
    assert all(cell["outputs"] for cell in get_tagged_cells(notebook, "nbval-check-output"))
    assert len(get_tagged_cells(notebook, "parameters")) == 1
    assert "".join(code_cells[0]["source"]) == build_install_cell()


@parametrize_notebooks
def test_every_claim_is_compared_by_nbval(notebook):
    claim_cells = [cell for cell in notebook.cells if "run.claim(" in "".join(cell["source"])]
    checked_cells = get_tagged_cells(notebook, "nbval-check-output")
    assert all(cell in checked_cells for cell in claim_cells if cell["cell_type"] == "code")


@parametrize_notebooks
def test_prose_has_a_formula_that_reports_can_typeset(notebook):
    prose = "\n\n".join("".join(cell["source"]) for cell in notebook.cells if cell["cell_type"] == "markdown")
    page = render_markdown(prose)
    assert "<math" in page
    assert "$" not in re.sub(r"(?s)<code>.*?</code>", "", page)


@parametrize_notebooks
def test_stored_outputs_are_small_and_clean(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert notebook.path.stat().st_size < 1_000_000
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]
    assert not re.search(r"<script|vnd\.jupyter\.widget|it/s[],]|site-packages", json.dumps(outputs))


@parametrize_notebooks
def test_presets_set_valid_parameters(notebook):
    assert {"smoke", "full"} <= notebook.presets.keys()
    assert {"seed", "device", "batch_tokens"} <= notebook.parameters.keys()
    for preset, values in notebook.presets.items():
        assert notebook.resolve_overrides(preset, {}) == values


BART_CASES = [
    pytest.param(name, "facebook/bart-large-mnli", marks=pytest.mark.trial)
    for name in NOTEBOOKS
    if name.startswith("contrastive")
]


@pytest.mark.parametrize(
    ("name", "model"), [*(pytest.param(name, "gpt2", marks=pytest.mark.slow) for name in NOTEBOOKS), *BART_CASES]
)
def test_smoke_preset_runs_on_second_model_family(name, model):
    """The cells run in this process, since starting a kernel takes as long as most presets do."""
    parameters = {"model": model} if "model" in NOTEBOOKS[name].parameters else {}
    gc.collect()  # the previous notebook's namespace is a reference cycle that holds its models
    with (
        mock.patch.object(kit.Run, "save", autospec=True, side_effect=kit.Run.save) as save,
        mock.patch.object(kit.Run, "claim", autospec=True, side_effect=kit.Run.claim) as claim,
    ):
        run_directory = execute_preset(name, "smoke", parameters)["run"].folder
    assert json.loads((run_directory / "metrics.json").read_text())
    assert list((run_directory / "figures").glob("*.pdf"))
    views = [call.args[2] for call in save.call_args_list]
    assert not [view for view in views if isinstance(view, Chart) and view.is_empty]
    assert all(isinstance(call.args[2], Verdict) for call in claim.call_args_list)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "original", "mutated"),
    [
        ("hooks/edits.py", "return x + value", "return x - value"),
        ("hooks/sites.py", "enumerate(blocks)", "enumerate(blocks, 1)"),
    ],
    ids=["flipped sign", "layer off by one"],
)
def test_nbval_detects_mutation(file, original, mutated, tmp_path):
    for directory in ("kit", "data", "notebooks"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    source = (tmp_path / "kit" / file).read_text()
    assert source.count(original) == 1
    (tmp_path / "kit" / file).write_text(source.replace(original, mutated))
    command = [sys.executable, "-m", "pytest", "-x", "--nbval-lax", "--nbval-current-env", "notebooks/quickstart.ipynb"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TQDM_DISABLE": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Cell outputs differ" in result.stdout


@pytest.mark.slow
def test_template_runs_under_plain_papermill(tmp_path):
    template = list_bundled_notebooks()["template"]
    parameters = template.resolve_overrides("smoke", {"model": "gpt2"})
    executed = papermill.execute_notebook(template.path, tmp_path / "executed.ipynb", parameters, progress_bar=False)
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert not any("Loading weights" in json.dumps(output) for output in outputs)  # transformers' progress widget
    record = json.loads((Path(os.environ["KIT_RUN_DIR"]) / "run.json").read_text())
    assert list(record["models"]) == ["gpt2"]
