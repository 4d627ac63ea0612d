"""Write the repository URL into pyproject.toml, and from there into each notebook's install cell and Colab badge.

Usage: python scripts/stamp.py URL [BRANCH]
"""

import re
import sys
import tomllib
from pathlib import Path
from urllib.parse import quote, urlsplit

import nbformat

ROOT = Path(__file__).parents[1]
_INSTALL_TEMPLATE = """\
# Installs kit where it is missing, as on Colab.
import importlib.util
import pathlib
import subprocess
import sys

if importlib.util.find_spec("kit") is None:
    address = "{}"
    source = max(pathlib.Path().glob("interp_notebooks-*.whl"), default=address)
    if not source:
        raise ImportError("Upload the interp_notebooks wheel beside this notebook, then run this cell again.")
    subprocess.check_call([sys.executable, "-m", "pip", "install", "--quiet", str(source)])
    importlib.invalidate_caches()"""
_BADGE_TEMPLATE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({})"


def build_install_cell(root: Path = ROOT) -> str:
    """Return the source of the install cell, which prefers an uploaded wheel to the URL in pyproject.toml."""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    return _INSTALL_TEMPLATE.format(project["tool"]["kit"]["source"])


def stamp_repository(url: str, branch: str = "main", root: Path = ROOT) -> None:
    """Make `branch` of the repository at `url` the install source of every notebook under `root`."""
    url = url.removeprefix("git+").rstrip("/")
    if not re.fullmatch(r"(https|file)://[\w.~%:/+-]+", url):  # the error omits the value, which may hold a password
        raise ValueError("URL must have the form https://github.com/you/interp-notebooks, with no password in it.")
    if not re.fullmatch(r"[\w./-]+", branch):
        raise ValueError(f"BRANCH may contain only letters, digits and the characters _ . / -, got {branch!r}.")
    project_path = root / "pyproject.toml"
    project_text = project_path.read_text(encoding="utf-8")
    project_text = re.sub(r'(?m)^source = ".*"', f'source = "git+{url}@{branch}"', project_text)
    project_path.write_text(project_text, encoding="utf-8")

    for path in (root / "notebooks").rglob("*.ipynb"):
        if ".ipynb_checkpoints" not in path.parts:
            colab_url = _build_colab_url(url, branch, path.relative_to(root))
            _stamp_notebook(path, build_install_cell(root), colab_url)


def _build_colab_url(repository_url: str, branch: str, relative_path: Path) -> str | None:
    """Return the URL that opens a notebook in Colab, or None if its host is not GitHub, which Colab requires."""
    repository = urlsplit(repository_url.removesuffix(".git"))
    if repository.hostname != "github.com":
        return None
    blob_path = quote(f"{repository.path}/blob/{branch}/{relative_path.as_posix()}")
    return f"https://colab.research.google.com/github{blob_path}"


def _stamp_notebook(path: Path, install_source: str, colab_url: str | None) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if cell.get("id") != "colab-badge"]
    for cell in notebook.cells:
        if "install" in cell.metadata.get("tags", []):
            cell.source = install_source
    if colab_url is not None:
        badge = _BADGE_TEMPLATE.format(colab_url)
        notebook.cells.insert(0, nbformat.v4.new_markdown_cell(badge, id="colab-badge", metadata={"tags": ["install"]}))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    try:
        stamp_repository(*sys.argv[1:3] or [""])
    except ValueError as error:
        sys.exit(str(error))
