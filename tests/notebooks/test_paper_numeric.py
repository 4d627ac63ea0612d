"""The numeric notebooks' `paper` presets run on a tiny Llama, and on files in the format of the authors' Wikidata."""

import numpy as np
import pandas as pd
import pytest

from kit.probes import PLS
from tests import tiny
from tests.notebooks.in_process import run_cells

PROPERTY_IDS = ["P569", "P570", "P571", "P2031", "P1082", "P2046", "P2044", "P625.lat", "P625.long"]
ROW_COUNTS = {"train": 1000, "dev": 110, "global_dev": 20}  # with under 1,000 names, the splits would be pooled
# The only overrides, apart from the model. With the presets' 100 entities, patching takes minutes.
PATCHING_OVERRIDES = {"dev_size": 3, "test_size": 3}
SIDE_EFFECT_OVERRIDES = PATCHING_OVERRIDES | {"train_size": 40, "probe_test_size": 3, "steps": 5}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    tiny.build("llama", hidden_size=64, num_hidden_layers=4).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write random entities with the authors' file names, and with some of their fields that kit does not read."""
    directory, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (directory / "wikidata").mkdir()
    for property_id in PROPERTY_IDS:
        for split, row_count in ROW_COUNTS.items():
            indices, values = rng.integers(10**6, size=row_count), rng.integers(1, 90, row_count)
            columns = {
                "entity_idx": indices,
                "entity_id": [f"Q{index}" for index in indices],
                "entity_label": ["".join(rng.choice(list("abcdefghij"), 7)).title() for _ in indices],
                "value": values,
                "unit_label": "1",
                "value_z_score": (values - values.mean()) / values.std(),
                "pred_id": property_id,
            }
            path = directory / f"wikidata/numprop_{property_id}.quantile_9.sample_0.{split}.jsonl"
            pd.DataFrame(columns).to_json(path, orient="records", lines=True)
    return directory


@pytest.fixture
def run_paper_preset(model_directory, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_DATA", str(data_directory))
    return lambda name, **overrides: run_cells(
        f"numeric/{name}", tmp_path, preset="paper", model=str(model_directory), **overrides
    )


@pytest.mark.slow
def test_directions_selects_k_on_100_dev_rows_at_papers_layer_and_token(run_paper_preset, tmp_path):
    recorder = run_paper_preset("01_directions")
    [fold] = recorder.namespace["folds"]
    assert [(len(train), len(dev)) for train, dev in fold.dev_splits] == [(1000, 100)]
    assert recorder.namespace["result"].choices == [(1, "last")]
    assert recorder.values["r2"].n == 20
    assert PLS.load(tmp_path / "artifacts/probe.safetensors").n_components_ == recorder.values["best_k"]


@pytest.mark.slow
def test_projections_plots_every_test_entity(run_paper_preset):
    points = run_paper_preset("02_projections").namespace["points"]
    assert points[["component 1", "component 2", "birth year"]].dropna().shape == (20, 3)


@pytest.mark.slow
def test_patching_asks_at_80_strengths_with_papers_suffix(run_paper_preset):
    recorder = run_paper_preset("03_patching", **PATCHING_OVERRIDES)
    assert recorder.namespace["example_prompt"].endswith("born? One word answer only: ")
    assert recorder.namespace["answers"].groupby(["condition", "entity"]).size().tolist() == [80] * 9
    assert not any(recorder.verdicts.values())


@pytest.mark.trial
def test_side_effects_fills_matrix_of_nine_properties(run_paper_preset):
    recorder = run_paper_preset("04_side_effects", **SIDE_EFFECT_OVERRIDES)
    assert recorder.namespace["rho"].notna().to_numpy().sum() == 10 * 9
    assert len(recorder.verdicts) == 2 * 9
    assert not any(recorder.verdicts.values())
