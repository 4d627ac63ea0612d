"""`make` keeps `.venv` only if this interpreter finished installing it. The requirements here install nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FAKE_PYTHON = """#!/bin/sh
[ "$1" = --version ] && echo "Python 3.11.7" || exit 1
"""


@pytest.fixture
def run_make(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "Makefile", tmp_path)
    for name in ("pyproject.toml", "requirements.txt"):
        (tmp_path / name).touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}

    def run_install(python=sys.executable):
        command = ["make", "install", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_install


@pytest.mark.slow
def test_make_install_recreates_venv_only_if_foreign_or_incomplete(run_make, tmp_path):
    marker = tmp_path / ".venv" / "marker"
    requirements = tmp_path / "requirements.txt"
    marker.parent.mkdir()
    marker.touch()
    (marker.parent / ".installed-by-another-python").touch()
    assert (run_make().returncode, marker.exists()) == (0, False)

    marker.touch()
    requirements.write_text("# changed\n")
    assert (run_make().returncode, marker.exists()) == (0, True)

    requirements.write_text("./missing-directory\n")
    assert run_make().returncode != 0
    requirements.write_text("")
    assert (run_make().returncode, marker.exists()) == (0, False)


def test_make_install_rejects_old_python_in_one_line(run_make, tmp_path):
    python = tmp_path / "python"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)
    result = run_make(python)
    [line] = (result.stdout + result.stderr).splitlines()
    assert "Python 3.12 or later is required" in line
    assert "Python 3.11.7" in line
    assert result.returncode != 0
    assert not (tmp_path / ".venv").exists()
