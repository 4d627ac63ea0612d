"""The shell recipes in the manual run as written."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.batch.test_reruns import SAVE_METRICS, read_metrics
from tests.test_recipes import list_recipes


def run_recipe(title):
    [script] = [recipe.values[0] for recipe in list_recipes("sh") if recipe.id == title]
    define_command = f'kit() {{ "{sys.executable}" -m kit "$@"; }}\n'
    return subprocess.check_output(["bash", "-ec", define_command + script], text=True).splitlines()


@pytest.mark.slow
def test_rerun_recipe_reproduces_metrics_of_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = run_recipe("Repeat a run")
    assert read_metrics("runs/second") == pytest.approx(read_metrics("archived"))
    assert [line.split()[0] for line in lines[1:3]] == ["metric", "lead"]


@pytest.mark.slow
def test_summary_recipe_prints_one_row_for_each_model(write_notebook):
    """A notebook without a model takes the template's name, since six real runs would take a minute."""
    write_notebook("model = ''\nn_questions = 0\nseed = 0", "metrics = {'lead': len(model) + seed}", SAVE_METRICS)
    os.rename("study.ipynb", "template.ipynb")
    lines = run_recipe("Compare seeds and models in one table")
    assert lines[2].split() == ["distilgpt2", "20", "lead", "11", "8.52", "13.5", "3", "0", "0", "0"]
    assert pd.read_csv(Path("runs/models/summary.csv"))["mean"].tolist() == [11, 22]
