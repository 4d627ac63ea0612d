"""The numeric notebooks' claims hold on a planted effect, and in at most 1 of 20 seeds on shuffled values."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import kit
from kit.hooks import Generation
from kit.scorers import Verdict
from kit.studies import numeric
from kit.views import InputError
from tests import tiny
from tests.notebooks.in_process import NULL_SEEDS, count_holding_claims, run_cells

ELEMENTS_PATH = Path(__file__).parents[1] / "studies/numeric/elements.csv"  # model-written
ELEMENTS = pd.read_csv(ELEMENTS_PATH)[["name", "atomic_number"]]
ELEMENTS["price"] = np.random.default_rng(0).permutation(ELEMENTS["atomic_number"])
COLUMNS = ["atomic_number", "price"]
PROMPT_PATTERN = re.compile(r" What is the (?P<property>.+?) of (?P<name>\w+)")
PARAMETERS = {"train_size": 100, "dev_size": 8, "test_size": 30, "fold_count": 3}


class SyntheticModel:
    """A model that encodes each of `COLUMNS` along one of 16 high-variance axes, and answers with that coordinate.

    A direction fitted to shuffled values therefore moves its answers too, as in a real model. Far outside the table's
    range it answers 1000. Tokens and positions are those of a tiny model.
    """

    def __init__(self):
        self._lm = tiny.load("gpt2")
        rng = np.random.default_rng(0)
        features = np.column_stack([ELEMENTS[COLUMNS], rng.normal(scale=34, size=(len(ELEMENTS), 14))])
        axes = np.linalg.qr(rng.normal(size=(self.d_model, features.shape[1]))).Q.T  # [features, d]
        x = features @ axes + rng.normal(scale=8, size=(len(ELEMENTS), self.d_model))
        self.axes = dict(zip(COLUMNS, axes, strict=False))
        self.representations = dict(zip(ELEMENTS["name"], x, strict=True))
        self.edit_gains = dict.fromkeys(COLUMNS, 1)

    def __getattr__(self, name):
        return getattr(self._lm, name)

    def read(self, prompts, sites, at, pool):
        rows = [torch.tensor(self.representations[PROMPT_PATTERN.match(prompt)["name"]]) for prompt in prompts]
        return dict.fromkeys(sites, tuple(x.expand(len(positions), -1) for x, positions in zip(rows, at, strict=True)))

    def generate(self, prompts, max_new_tokens, edits, **options):
        offsets = sum(len(edit.sites) * np.asarray(edit.value) for edit in edits)
        generations = []
        for prompt, offset in zip(prompts, np.broadcast_to(offsets, (len(prompts), self.d_model)), strict=True):
            match = PROMPT_PATTERN.match(prompt)
            column = match["property"].replace(" ", "_")
            answer = (self.representations[match["name"]] + self.edit_gains[column] * offset) @ self.axes[column]
            answer += 8 * np.sin(1000 * answer)  # deterministic noise
            generations.append(Generation(f" {answer if answer < 170 else 1000:.0f}.", [], "eos", None))
        return generations


@pytest.fixture
def model(monkeypatch):
    model = SyntheticModel()
    monkeypatch.setattr(kit, "load", lambda *args, **kwargs: model)
    return model


def shuffle_values(seed):
    rng = np.random.default_rng([seed, 1])
    return ELEMENTS.assign(**{column: rng.permutation(ELEMENTS[column]) for column in COLUMNS})


def run_notebook(name, table, directory, **parameters):
    parameters = PARAMETERS | parameters
    if name == "04_side_effects":
        parameters["properties"] = [{"data": table, "value": column} for column in COLUMNS]
    else:
        parameters |= {"data": table, "value": "atomic_number"}
    if name == "01_directions":
        parameters |= {"poolings": ["last"], "n_components": 12, "test_size": 118}
    if name in ("03_patching", "04_side_effects"):
        parameters["candidates"] = None
    if name == "02_projections":
        del parameters["dev_size"]
    return run_cells(f"numeric/{name}", directory, **parameters)


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("name", "metric"),
    [
        pytest.param("01_directions", "r2", marks=pytest.mark.trial),
        pytest.param("02_projections", "r2", marks=pytest.mark.trial),
        pytest.param("03_patching", "rho", marks=pytest.mark.slow),
        pytest.param("04_side_effects", "rho_price", marks=pytest.mark.trial),
    ],
)
def test_claims_rarely_hold_on_shuffled_values(name, metric, tmp_path):
    recorders = [run_notebook(name, shuffle_values(seed), tmp_path, seed=seed) for seed in NULL_SEEDS]
    assert all(np.isfinite(recorder.values[metric]).all() for recorder in recorders)
    counts = count_holding_claims(recorders)
    assert max(counts.values()) <= 1, counts


@pytest.mark.usefixtures("model")
@pytest.mark.trial
@pytest.mark.parametrize("name", ["01_directions", "02_projections"])
def test_probing_claims_hold_on_planted_values(name, tmp_path):
    assert set(run_notebook(name, ELEMENTS, tmp_path).verdicts.values()) == {Verdict.HOLDS}


@pytest.mark.slow
@pytest.mark.usefixtures("model")
def test_patching_claims_hold_on_planted_effect_unless_edit_overshoots(tmp_path):
    calibrated = run_notebook("03_patching", ELEMENTS, tmp_path)
    assert list(calibrated.verdicts.values()) == [Verdict.HOLDS] * 3
    assert 30 < calibrated.values["shift"].value < 117
    with pytest.raises(InputError, match="shorter"):
        calibrated.namespace["compare_answers"]("x" * 500, "fitted", 0.5)

    overshot = run_notebook("03_patching", ELEMENTS, tmp_path, calibrate=False)
    assert overshot.values["shift"].value > 900
    assert list(overshot.verdicts.values())[-1] is Verdict.FAILS


@pytest.mark.slow
def test_side_effect_claims_fail_for_direction_that_moves_its_property_the_wrong_way(model, tmp_path):
    model.edit_gains["price"] = -1
    verdicts = run_notebook("04_side_effects", ELEMENTS, tmp_path, n_components=1).verdicts
    assert list(verdicts.values()) == [Verdict.HOLDS] * 2 + [Verdict.FAILS] * 2


@pytest.mark.trial
def test_surface_widget_rejects_interpolation_between_collinear_points(model, tmp_path):
    test_names = numeric.load_property(ELEMENTS, value="atomic_number").test["label"]
    model.representations |= {name: index * model.axes["price"] for index, name in enumerate(test_names)}
    plot_surface = run_notebook("02_projections", ELEMENTS, tmp_path, fold_count=1).namespace["plot_surface"]
    plot_surface("viridis", "nearest").save(tmp_path / "surface.png")
    with pytest.raises(InputError, match="choose nearest"):
        plot_surface("viridis", "cubic")
