"""Each recipe in the manual has at most ten lines, and runs as written."""

import re
from pathlib import Path

import pytest

RECIPES_PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
MAX_LINE_COUNT = 10


def list_recipes(language):
    sections = re.findall(r"(?ms)^## ([^\n]+)\n(.*?)(?=^## |\Z)", RECIPES_PAGE.read_text())
    return [
        pytest.param(code, id=title)
        for title, section in sections
        for code in re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    ]


@pytest.mark.parametrize("code", list_recipes(r"\w+"))
def test_recipe_has_at_most_ten_lines(code):
    assert len([line for line in code.splitlines() if line.strip()]) <= MAX_LINE_COUNT


@pytest.mark.real
@pytest.mark.parametrize("code", list_recipes("python"))
def test_recipe_runs_and_prints_finite_results(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    output = capsys.readouterr().out
    assert output.strip()
    assert not re.search(r"(?i)\b(nan|inf)\b", output)
