"""The figures in the README and the docs must equal the recorded results."""

import json
import re

import pytest

from kit import store
from kit.batch.notebooks import find_notebook
from scripts.record_results import Experiment, add_run, read_experiments
from scripts.repository import RESULTS_DIRECTORY, ROOT
from scripts.speed_results import SPEED_PATH
from scripts.update_figures import FIGURE, PAGES, render_figures

RUNS = [
    {"metrics": {"r2": 0.614, "r2_low": -0.08, "r2_high": None, "rho": None}, "claims": {"it is readable": "holds"}},
    {"metrics": {"r2": 0.702}, "claims": {"it is readable": "inconclusive"}},
    {"metrics": {"r2": 0.664}, "claims": {"it is readable": "holds"}},
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_figures_equal_their_results_files(page):
    markdown = page.read_text()
    assert markdown == render_figures(markdown, page.parent), "Run python -m scripts.update_figures."
    assert len(FIGURE.findall(markdown)) == len(re.findall(r"\]\([^)]*\.json#", markdown))


def test_results_files_match_their_experiments():
    experiments = read_experiments()
    for experiment in experiments.values():
        find_notebook(experiment.notebook).resolve_overrides(experiment.preset, experiment.parameters)
    paths = set(RESULTS_DIRECTORY.glob("*.json")) - {SPEED_PATH}
    recorded = {path.stem: json.loads(path.read_text()) for path in paths}
    assert {name for name, experiment in experiments.items() if not experiment.long} <= recorded.keys()
    for name, results in recorded.items():
        assert (results["command"], results["seeds"]) == (experiments[name].command, experiments[name].seeds)


def test_headlines_have_three_seeds_and_a_range():
    links = [link for link in FIGURE.finditer((ROOT / "README.md").read_text()) if ROOT / link["path"] != SPEED_PATH]
    assert links
    for link in links:
        assert len(json.loads((ROOT / link["path"]).read_text())["seeds"]) >= 3
        assert " to " in link["text"] or link["key"].startswith("claim:")


@pytest.mark.parametrize(
    ("run_count", "key", "stale_text", "expected"),
    [
        (3, "r2", "0.99", "0.66"),
        (3, "r2", "0.0 (0)", "0.7 (0.6 to 0.7)"),
        (3, "r2", "5% [1%, 9%]", "66% (61% to 70%)"),
        (1, "r2", "−0.10 (0.1 to 0.2)", "0.61 [−0.08, ∞]"),
        (1, "claim:is-readable", "fails", "holds"),
        (3, "claim:is-readable", "fails", "holds in 2, inconclusive in 1 of 3 seeds"),
    ],
)
def test_stale_figure_is_rewritten(run_count, key, stale_text, expected, tmp_path):
    store.write_text(tmp_path / "results/probe.json", json.dumps({"runs": RUNS[:run_count]}))
    page = f"See [the paper](paper.md): R² is [{{}}](results/probe.json#{key})."
    assert render_figures(page.format(stale_text), tmp_path) == page.format(expected)
    assert render_figures(page.format(expected), tmp_path) == page.format(expected)


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ("[0.5](results/probe.json#rho)", "absent or undefined"),
        ("[about half](results/probe.json#r2)", "must look like"),
        ("[holds](results/probe.json#claim:steers)", "0 claims contain"),
    ],
)
def test_invalid_figure_is_rejected(link, message, tmp_path):
    store.write_text(tmp_path / "results/probe.json", json.dumps({"runs": RUNS}))
    with pytest.raises(ValueError, match=message):
        render_figures(link, tmp_path)


def test_runs_are_merged_only_with_equal_code_and_parameters(tmp_path):
    def record_seed(seed, code_hash="a", depth=0.4):
        record = {key: {} for key in ("versions", "hardware", "models", "data", "claims")}
        record |= {"parameters": {"seed": seed, "depth": depth}, "code_hash": code_hash}
        store.write_text(tmp_path / "run/run.json", json.dumps(record))
        add_run(tmp_path / "results.json", Experiment("template").command, "0a1b2c3", tmp_path / "run")
        return store.read_json(tmp_path / "results.json")["seeds"]

    assert [record_seed(seed) for seed in (1, 0, 1)] == [[1], [0, 1], [0, 1]]
    assert record_seed(2, code_hash="b") == [2]
    assert record_seed(0, code_hash="b", depth=0.5) == [0]
