from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from kit.probes import INLP, LEACE, RandomEraser, SpanEraser


def generate_data(row_count=3000, width=12, class_count=2, seed=0):
    """Return correlated representations [row_count, width] whose mean depends on the label, and the labels."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(row_count) % class_count
    noise = rng.normal(size=(row_count, width))
    class_means = 1.5 * rng.normal(size=(class_count, width))
    mixing = rng.normal(size=(width, width))
    return (noise + class_means[y]) @ mixing + 5, y


def compute_probe_accuracy(eraser, h, y):
    eraser.fit(h[:2000], y[:2000])
    probe = LogisticRegression(max_iter=1000).fit(eraser.transform(h[2000:2500]), y[2000:2500])
    return probe.score(eraser.transform(h[2500:]), y[2500:])


@pytest.mark.parametrize("class_count", [2, 4])
def test_leace_matches_concept_erasure_package(class_count, monkeypatch):
    # The package decorates two functions that LEACE does not use with torch.jit.script, which torch 2.16 removed.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from concept_erasure import LeaceEraser

    h, y = generate_data(500, class_count=class_count)
    options = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-9}
    reference = LeaceEraser.fit(torch.tensor(h[:400]), torch.eye(class_count).double()[y[:400]], **options)
    eraser = LEACE(shrinkage=0).fit(h[:400], y[:400])
    assert eraser.rank_ == class_count - 1
    np.testing.assert_allclose(eraser.transform(h[400:]), reference(torch.tensor(h[400:])), atol=1e-6)


@given(st.integers(0, 10**6), st.integers(2, 4), st.sampled_from([9, 60]), st.sampled_from([None, 0, 0.5]))
def test_leace_equalizes_class_means_and_is_idempotent(seed, class_count, row_count, shrinkage):
    h, y = generate_data(row_count, class_count=class_count, seed=seed)
    eraser = LEACE(shrinkage=shrinkage).fit(h, y)
    erased = eraser.transform(h)
    for label in range(class_count):
        np.testing.assert_allclose(erased[y == label].mean(0), h.mean(0), atol=1e-6)
    np.testing.assert_allclose(eraser.transform(erased), erased, atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_erasers_reduce_probe_to_chance_and_controls_do_not(class_count):
    h, y = generate_data(class_count=class_count)
    for eraser in (LEACE(), INLP()):
        assert compute_probe_accuracy(eraser, h, y) < 1 / class_count + 0.07
    for control in (LEACE(shuffle=True), RandomEraser(class_count - 1)):
        assert compute_probe_accuracy(control, h, y) > 0.9


def test_leace_generalizes_to_unseen_rows_in_high_dimensions():
    rng = np.random.default_rng(0)
    y = np.arange(3400) % 2
    h = rng.normal(size=(3400, 300)) * np.r_[10, np.ones(299)] + np.outer(y, np.r_[8, np.zeros(299)])

    def compute_mean_distance(eraser):
        erased = eraser.fit(h[:400], y[:400]).transform(h[400:])
        return np.linalg.norm(erased[1::2].mean(0) - erased[::2].mean(0))

    assert compute_mean_distance(LEACE()) < 3 < 5 < compute_mean_distance(LEACE(shrinkage=0))


def test_inlp_reports_convergence_and_preserves_mean_only_if_centered():
    h, y = generate_data()
    capped, converged = INLP(max_iterations=1).fit(h, y), INLP().fit(h, y)
    assert (capped.converged_, capped.rank_, converged.converged_) == (False, 1, True)
    np.testing.assert_allclose(converged.readers_ @ converged.readers_.T, np.eye(converged.rank_), atol=1e-9)
    np.testing.assert_allclose(converged.transform(h).mean(0), h.mean(0))
    assert not np.allclose(INLP(centre=False).fit(h, y).transform(h).mean(0), h.mean(0))


@pytest.mark.parametrize("eraser", [LEACE(shrinkage=0.1), INLP(max_iterations=2), RandomEraser(3, seed=4)])
def test_eraser_fits_in_pipeline_and_round_trips(eraser, tmp_path):
    h, y = generate_data(200)
    fitted = make_pipeline(clone(eraser), LogisticRegression()).fit(h, np.array(["a", "b"])[y])[0]
    fitted.save(tmp_path / "eraser")
    np.testing.assert_array_equal(
        type(eraser).load(tmp_path / "eraser").transform(torch.tensor(h)), fitted.transform(h)
    )


def test_project_out_composes_with_eraser_and_round_trips(tmp_path):
    h, y = generate_data(200)
    eraser, directions = LEACE().fit(h, y), np.eye(12)[:5]
    expected = eraser.transform(h)
    expected[:, :5] = h.mean(0)[:5]
    eraser.project_out(directions).save(tmp_path / "eraser")
    extended = LEACE.load(tmp_path / "eraser")
    np.testing.assert_allclose(extended.transform(h), expected)
    assert (eraser.rank_, extended.rank_, eraser.project_out(directions[:0]).rank_) == (1, 6, 1)
    with pytest.raises(ValueError, match="orthonormal"):
        eraser.project_out(2 * directions)


def test_leace_loads_format_1():
    eraser = LEACE.load(Path(__file__).with_name("leace_format_1.safetensors"))
    np.testing.assert_allclose(eraser.transform([[7.0, 3.0]]), [[1, 3]], atol=1e-9)


@pytest.mark.parametrize("eraser", [LEACE(), INLP()])
def test_fit_rejects_invalid_concept_labels(eraser):
    h, _ = generate_data(200)
    for labels, message in (
        ([1] * 200, "one value"),
        (range(200), "200 values"),
        ([0, np.nan] * 100, "missing"),
        ([0, 1], "each of the 200"),
    ):
        with pytest.raises(ValueError, match=message):
            eraser.fit(h, list(labels))


@given(st.integers(2, 12), st.sampled_from([1e-6, 0.01, 1.0]))
def test_span_eraser_equals_ridge_solution(row_count, softness):
    rng = np.random.default_rng(row_count)
    rows = 3 + rng.normal(size=(row_count, 8))
    vector = rng.normal(size=8)
    second_moments = rows.T @ rows / np.square(rows).sum()
    expected = softness * np.linalg.solve(second_moments + softness * np.eye(8), vector)
    np.testing.assert_allclose(SpanEraser(softness).fit(rows).transform([vector])[0], expected, atol=1e-8)
