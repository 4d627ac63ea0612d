import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.mark.slow
def test_wheel_contains_notebooks_data_and_report_template(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = (
        "import kit; from kit.batch.notebooks import find_notebook;"
        "print(find_notebook('quickstart').path, len(kit.data.read_entities('people', value='birth_year')), sep='\\n')"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    notebook_path, entity_count = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    ).splitlines()
    assert Path(notebook_path).is_relative_to(tmp_path / "site")
    assert int(entity_count) >= 800
    for name in ("batch/report.html.j2", "views/templates", "py.typed"):
        assert (tmp_path / "site/kit" / name).exists()
