"""`make test-install`: a new environment outside the checkout, with the newest versions that pip resolves."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.installs import NO_NETWORK


@pytest.mark.trial
def test_install_from_wheel_and_from_git_runs_notebooks(wheel, repository, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    base_environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KIT_DATA")}

    def run_program(program, *arguments, **environment):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        subprocess.run(command, cwd=tmp_path, env=base_environment | environment, check=True)

    def read_metrics(run_name):
        return json.loads((tmp_path / run_name / "metrics.json").read_text())

    run_program("pip", "install", "--quiet", "--no-compile", wheel, f"torch=={torch.__version__.partition('+')[0]}")
    run_program("kit", "run", "quickstart", "--out", "first")
    assert read_metrics("first")["r2"] > 0.3 > read_metrics("first")["r2_shuffled"]

    run_program("pip", "uninstall", "--quiet", "--yes", "interp-notebooks")
    run_program("pip", "install", "--quiet", f"git+{repository.as_uri()}")
    run_program("kit", "run", "quickstart", "--out", "second", **NO_NETWORK)
    assert read_metrics("second") == pytest.approx(read_metrics("first"), abs=1e-3)
    run_program("kit", "new", "project")
    run_program("kit", "run", "project/my_study.ipynb", "--out", "third", **NO_NETWORK)
    assert read_metrics("third")["lead_low"] > read_metrics("third")["lead_control"]
