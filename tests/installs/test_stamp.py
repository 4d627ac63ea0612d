import shutil

import nbformat
import pytest

from kit.batch.notebooks import find_notebook
from scripts.stamp import ROOT, stamp_repository


def test_stamp_repository_updates_install_cells_and_badges(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "notebooks" / "numeric", tmp_path / "notebooks" / "numeric")
    path = tmp_path / "notebooks" / "numeric" / "03_patching.ipynb"
    title = find_notebook(str(path)).title
    for account in ("old", "ada"):
        stamp_repository(f"https://github.com/{account}/kit.git", root=tmp_path)
    badge, _, install, *_ = nbformat.read(path, 4).cells
    assert badge.source.endswith("/github/ada/kit/blob/main/notebooks/numeric/03_patching.ipynb)")
    assert 'address = "git+https://github.com/ada/kit.git@main"' in install.source
    assert ("old/kit" in path.read_text(), find_notebook(str(path)).title) == (False, title)

    stamp_repository("https://example.org/ada/kit", "v1", root=tmp_path)
    assert "colab-badge" not in path.read_text()
    assert "git+https://example.org/ada/kit@v1" in path.read_text()


@pytest.mark.parametrize("url", ["interp-notebooks", "https://me:secret@github.com/a/b", 'https://a.org/"; import os'])
def test_stamp_repository_rejects_bare_name_password_and_code(url, tmp_path):
    with pytest.raises(ValueError, match="URL must have the form"):
        stamp_repository(url, root=tmp_path)
