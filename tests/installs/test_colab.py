"""`make test-colab`: the environment in TESTED_PYTHON has Colab's versions, and does not have kit yet."""

import json
import os
import shutil
import subprocess

import papermill
import pytest

from kit.batch.notebooks import list_bundled_notebooks
from tests.installs import NO_NETWORK, PYTHON

pytestmark = [pytest.mark.trial, pytest.mark.skipif("TESTED_PYTHON" not in os.environ, reason="use make test-colab")]


def get_installed_versions():
    listing = subprocess.check_output([PYTHON, "-m", "pip", "list", "--format=json"], cwd=os.path.dirname(PYTHON))
    return {package["name"]: package["version"] for package in json.loads(listing)}


def test_install_cell_installs_kit_and_replaces_only_peft(wheel, tmp_path):
    initial_versions = get_installed_versions()
    notebook = list_bundled_notebooks()["template"]
    assert not {"interp-notebooks", "interp_notebooks"} & initial_versions.keys()
    shutil.copy(wheel, tmp_path)
    papermill.execute_notebook(
        notebook.path, tmp_path / "standalone.ipynb", notebook.resolve_overrides("smoke", {}), prepare_only=True
    )
    command = [PYTHON, "-m", "nbconvert", "--execute", "--to", "notebook", "--inplace", "standalone.ipynb"]
    subprocess.run(command, cwd=tmp_path, check=True)
    final_versions = get_installed_versions()
    assert {name for name in initial_versions if final_versions.get(name) != initial_versions[name]} == {"peft"}


@pytest.mark.parametrize("name", list_bundled_notebooks())
def test_smoke_preset_runs_offline(name, tmp_path):
    """The models are those that `make test` has cached."""
    command = [PYTHON, "-m", "kit", "run", name, "--preset", "smoke", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | NO_NETWORK, check=True)
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert json.loads((tmp_path / "run" / "run.json").read_text())["versions"]["pandas"] == "2.2.3"
