import nbformat
import pytest


@pytest.fixture
def write_notebook(tmp_path, monkeypatch):
    """Writes study.ipynb, from its parameters cell and further code cells, to an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write_notebook(parameters, *sources):
        cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
        nbformat.write(
            nbformat.v4.new_notebook(cells=[*cells, *map(nbformat.v4.new_code_cell, sources)]), "study.ipynb"
        )

    return write_notebook
