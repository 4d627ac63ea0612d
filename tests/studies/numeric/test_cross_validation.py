import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import r2_score

import kit
from kit.studies import numeric

ELEMENTS_PATH = Path(__file__).with_name("elements.csv")  # model-written


@pytest.fixture(scope="module")
def folds():
    return numeric.create_folds(numeric.load_property(ELEMENTS_PATH, value="atomic_number"))


def create_representations(folds, noise_scale, seed=0):
    rng = np.random.default_rng(seed)
    return np.outer(folds.rows.value, rng.normal(size=12)) + rng.normal(scale=noise_scale, size=(len(folds.rows), 12))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sizes", [(None, None, None), (40, 5, 20)])
def test_folds_never_share_a_name_between_roles(seed, sizes):
    rng = np.random.default_rng(seed)
    names = [f"{rng.choice(['St. Anne', 'ST ANNE'])} {index}" for index in rng.integers(40, size=300)]
    table = pd.DataFrame({"name": names, "size": [*rng.normal(size=299), None]})
    folds = numeric.create_folds(numeric.load_property(table, sizes=sizes, seed=seed))
    keys = folds.rows.label.str.split().str[-1]
    assert len(folds) == 5
    assert len(set(folds.test)) == len(folds.test) == (sizes[2] or 299)
    for index, fold in enumerate(folds):
        assert (folds.rows.fold[fold.test] == index).all()
        assert not set(keys[fold.train]) & set(keys[fold.test])
        for train, dev in fold.dev_splits:
            assert not set(keys[train]) & set(keys[dev])
            assert not {*keys[train], *keys[dev]} & set(keys[fold.test])


def test_folds_are_stratified_and_depend_on_seed(folds):
    assert (folds.rows.groupby((folds.rows.value - 1) // 5).fold.agg(lambda fold: fold.is_unique)).all()
    other_folds = numeric.create_folds(numeric.load_property(ELEMENTS_PATH, value="atomic_number", seed=1))
    assert (folds.rows.set_index("label").fold - other_folds.rows.set_index("label").fold).ne(0).mean() > 0.5


def test_rotating_splits_take_dev_rows_from_next_fold(folds):
    assert [set(folds.rows.fold[dev]) for _, dev in folds.get_rotating_splits()] == [{1}, {2}, {3}, {4}, {0}]


def test_large_table_keeps_its_fixed_split_unless_fold_count_is_given():
    prop = numeric.load_property("people", sizes=(40, 10, 12))
    folds = numeric.create_folds(prop)
    [fold] = folds
    [(train, dev)] = fold.dev_splits
    for indices, split in [(fold.train, "train"), (train, "train"), (dev, "dev"), (fold.test, "test")]:
        assert folds.rows.label[indices].tolist() == prop[split].label.tolist()
    assert len(numeric.create_folds(prop, 4)) == 4
    with pytest.raises(ValueError, match="fold_count must be 1 or from 3 to 400, got fold_count=2"):
        numeric.create_folds(prop, 2)


@pytest.mark.parametrize(("train_size", "expected_fit_sizes"), [(1000, (768, 960)), (500, (500, 500))])
def test_dev_folds_partition_train_and_dev_rows_and_respect_train_size(train_size, expected_fit_sizes):
    prop = numeric.load_property("people", sizes=(train_size, None, 30))
    folds = numeric.create_folds(prop, dev_fold_count=5)
    [fold], labels = folds, folds.rows.label
    assert labels[fold.test].tolist() == prop.test.label.tolist()
    dev_labels = [label for _, dev in fold.dev_splits for label in labels[dev]]
    assert sorted(dev_labels) == sorted([*prop.train.label, *prop.dev.label])
    for train, dev in fold.dev_splits:
        assert (len(train), len(fold.train)) == expected_fit_sizes
        assert not set(train) & {*dev, *fold.test}
    assert not set(fold.train) & set(fold.test)
    with pytest.raises(ValueError, match=r"dev_fold_count must be 1 or from 3 to \d+, got dev_fold_count=2"):
        numeric.create_folds(prop, dev_fold_count=2)


def test_dev_margin_is_students_interval_over_dev_folds():
    prop = numeric.load_property(ELEMENTS_PATH, value="atomic_number")
    folds = numeric.create_folds(prop, 1, dev_fold_count=5)
    x, y = create_representations(folds, 100), folds.rows.value.to_numpy()
    scores = [
        PLSRegression(2).fit(x[train], y[train]).score(x[dev], y[dev]) for train, dev in folds.folds[0].dev_splits
    ]
    low, high = stats.ttest_1samp(scores, 0).confidence_interval()
    curves = numeric.cross_validate({"x": x}, folds, n_components=2).curves.set_index(["method", "condition", "k"])
    assert curves.dev_margin["PLS", "real", 2] == pytest.approx((high - low) / 2)
    assert (
        numeric.cross_validate({"x": x}, numeric.create_folds(prop, 1), n_components=2).curves.dev_margin.isna().all()
    )


def test_shared_folds_hold_test_entities_out_from_every_property():
    table = pd.read_csv(ELEMENTS_PATH)
    entries = [{"data": table, "value": "atomic_number"}, {"data": table[:-18], "value": "atomic_mass"}]
    props = numeric.load_properties(entries, sizes=(None, 4, 110))
    shared = numeric.create_shared_folds(props)
    assert [len(folds) for folds in shared] == [5, 5]
    assert len(shared[0].test) <= 110
    assert len(shared[1].test) == 100
    for tested, fitted in itertools.product(shared, repeat=2):
        for tested_fold, fitted_fold in zip(tested, fitted, strict=True):
            used_rows = np.concatenate([fitted_fold.train, *itertools.chain(*fitted_fold.dev_splits)])
            assert not set(tested.rows.label[tested_fold.test]) & set(fitted.rows.label[used_rows])
    assert [len(folds) for folds in numeric.create_shared_folds(props, 1)] == [1, 1]


def test_cross_validate_equals_nested_loops_of_scikit_learn(folds):
    x = {name: create_representations(folds, 100, seed) for seed, name in enumerate("ab")}
    y = folds.rows.value.to_numpy()
    result = numeric.cross_validate(x, folds, n_components=3)

    def predict(key, k, train, held_out):
        return PLSRegression(k).fit(x[key][train], y[train]).predict(x[key][held_out])

    expected = []
    for fold, choice in zip(folds, result.choices, strict=True):
        dev_y = np.concatenate([y[dev] for _, dev in fold.dev_splits])
        scores = {
            (key, k): r2_score(dev_y, np.concatenate([predict(key, k, *split) for split in fold.dev_splits]))
            for key in x
            for k in (1, 2, 3)
        }
        key, k = max(scores, key=scores.get)
        assert key == choice
        expected.extend(predict(key, k, fold.train, fold.test))
    assert result.estimate_r2().value == pytest.approx(r2_score(y[folds.test], expected))
    assert result.estimate_r2().n == 118


def test_test_values_do_not_affect_their_own_predictions(folds):
    x = {layer: create_representations(folds, 100, layer) for layer in range(3)}
    changed_rows = folds.rows.assign(value=folds.rows.value.where(folds.rows.fold != 0, -(folds.rows.value**2)))
    original, changed = (
        numeric.cross_validate(x, variant, "power", 3).predictions.query("fold == 0 and condition == 'real'")
        for variant in (folds, replace(folds, rows=changed_rows))
    )
    pd.testing.assert_frame_equal(original.drop(columns="target"), changed.drop(columns="target"))


@pytest.mark.parametrize("transform", ["norm", "standard"])
def test_linear_transform_does_not_change_r2_when_one_fold_has_an_outlier(folds, transform):
    folds = replace(folds, rows=folds.rows.replace({"value": {1: -300}}))
    x = {"x": create_representations(folds, 100)}
    expected, actual = (numeric.compute_dev_r2(x, folds, name, 2) for name in ("value", transform))
    pd.testing.assert_frame_equal(actual, expected)


def test_cross_validate_selects_only_candidates_that_vary(folds):
    x = {"clean": create_representations(folds, 1), "noisy": create_representations(folds, 300)}
    x["constant"] = np.ones((118, 12))
    x["one outlier"] = np.eye(118, 1) @ np.ones((1, 12))  # constant in the splits that hold row 0 out
    result = numeric.cross_validate(x, folds, n_components=2, candidates=["constant", "one outlier", "noisy"])
    assert result.choices == ["noisy"] * 5
    assert result.estimate_r2(condition="shuffled labels").value < 0.05
    with pytest.raises(ValueError, match="same representation"):
        numeric.cross_validate(x, folds, n_components=2, candidates=["constant"])
    with pytest.raises(ValueError, match="one row for each of the 118"):
        numeric.cross_validate({"short": x["clean"][:50]}, folds)


@pytest.mark.real
def test_r2_on_elements_varies_little_between_seeds():
    lm = kit.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    props = [numeric.load_property(ELEMENTS_PATH, value="atomic_number", seed=seed) for seed in range(3)]
    names = pd.Index(props[0].table.label)
    x = numeric.represent(lm, props[0], names, range(0, 31, 6))
    scores = []
    for folds in map(numeric.create_folds, props):
        features = {key: rows[names.get_indexer(folds.rows.label)] for key, rows in x.items()}
        scores.append(numeric.cross_validate(features, folds, "power", 10).estimate_r2().value)
    assert min(scores) > 0.5
    assert np.ptp(scores) < 0.15
