"""The documented examples and the notebooks of commit b38a723 must run unchanged.

`programs.tar.gz` holds that commit's README, docs and notebooks, without the notebooks' outputs.
"""

import gc
import json
import pkgutil
import re
import tarfile
from pathlib import Path

import pytest
import yaml
from IPython.display import display

with tarfile.open(Path(__file__).with_name("programs.tar.gz")) as archive:
    FILES = {member.name: archive.extractfile(member).read().decode() for member in archive if member.isfile()}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    gc.collect()  # a program's namespace is a reference cycle that holds its models


@pytest.mark.parametrize("page", [name for name in FILES if name.endswith(".md") and "```python" in FILES[name]])
def test_released_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", FILES[page], re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".ipynb")])
def test_released_notebook_runs_with_smoke_preset(name):
    """The cells run in this process, since starting a kernel takes as long as most presets do."""
    namespace = {"display": display}
    for cell in json.loads(FILES[name])["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
        if "parameters" in cell["metadata"].get("tags", []):
            namespace |= yaml.safe_load(FILES[name.replace(".ipynb", ".yaml")])["smoke"]
    assert json.loads((namespace["run"].folder / "metrics.json").read_text())
    assert list((namespace["run"].folder / "figures").glob("*.pdf"))


def test_released_api_page_names_exist():
    rows = re.findall(r"(?m)^\| `(kit[\w.]*)` \|.*\|(.*)\|$", FILES["docs/api.md"])
    assert len(rows) > 20
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(pkgutil.resolve_name(module), name), (module, name)
