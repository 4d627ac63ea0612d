from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import decomposition
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from kit.probes import PCA, PLS, Curve

parametrize_probe_class = pytest.mark.parametrize("probe_class", [PLS, PCA])
problem_specs = st.tuples(st.integers(0, 99), st.integers(20, 60), st.integers(8, 80))  # seed, n, d


def make_problem(seed=0, n=60, d=20):
    """Return x [n, d] and y [n] for train, then for dev, with correlated columns of unequal scale."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2 * n, d)) @ rng.normal(size=(d, d)) * rng.lognormal(size=d) + 5
    y = 1900 + x @ rng.normal(size=d) + rng.normal(size=2 * n)
    return x[:n], y[:n], x[n:], y[n:]


@given(problem_specs, st.booleans())
def test_pls_sweep_equals_sklearn_refit_for_every_k(problem_spec, scale):
    x, y, x_dev, y_dev = make_problem(*problem_spec)
    expected = [PLSRegression(k, scale=scale).fit(x, y).score(x_dev, y_dev) for k in range(1, 7)]
    np.testing.assert_allclose(PLS(6, scale=scale).fit(x, y).sweep(x_dev, y_dev), expected, atol=1e-8)


@given(problem_specs)
def test_pca_sweep_equals_sklearn_pipeline_for_every_k(problem_spec):
    x, y, x_dev, y_dev = make_problem(*problem_spec)
    pipelines = [(StandardScaler(), decomposition.PCA(k, svd_solver="full"), LinearRegression()) for k in range(1, 7)]
    expected = [make_pipeline(*steps).fit(x, y).score(x_dev, y_dev) for steps in pipelines]
    np.testing.assert_allclose(PCA(6).fit(x, y).sweep(x_dev, y_dev), expected, atol=1e-8)


@parametrize_probe_class
@given(problem_specs)
def test_direction_changes_only_its_score_and_increases_prediction(probe_class, problem_spec):
    x, y, *_ = make_problem(*problem_spec)
    probe = probe_class(5).fit(x, y)
    shifted = x[0] + 3 * probe.directions_
    np.testing.assert_allclose(probe.transform(shifted) - probe.transform(x[:1]), 3 * np.eye(5), atol=1e-8)
    assert (probe.predict(shifted) > probe.predict(x[:1])).all()
    np.testing.assert_allclose(x @ probe.coef_ + probe.intercept_, probe.predict(x))


@parametrize_probe_class
def test_fit_warns_and_stops_at_numerical_rank(probe_class):
    x, y, *_ = make_problem(d=3)
    x = np.hstack([x, 2 * x, np.full((len(x), 2), 0.1)])
    with pytest.warns(UserWarning, match="support 3 of the 50"):
        probe = probe_class(50).fit(x, y)
    np.testing.assert_allclose(probe.predict(x), LinearRegression().fit(x[:, :3], y).predict(x[:, :3]))
    assert not probe.directions_[:, -2:].any()


@parametrize_probe_class
@pytest.mark.filterwarnings("ignore")
def test_probe_passes_sklearn_estimator_checks(probe_class):
    results = check_estimator(probe_class(n_components=10), on_fail=None)
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


@parametrize_probe_class
def test_save_and_load_preserve_predictions_and_directions(probe_class, tmp_path):
    x, y, *_ = make_problem()
    probe = probe_class(np.int64(4)).fit(torch.tensor(x, requires_grad=True), torch.tensor(y))
    probe.save(tmp_path / "probe.safetensors")
    loaded = probe_class.load(tmp_path / "probe.safetensors")
    np.testing.assert_array_equal(loaded.predict(x, k=2), probe.predict(x, k=2))
    np.testing.assert_array_equal(loaded.directions_, probe.directions_)


def test_load_reads_format_1():
    x, y, x_dev, _ = make_problem()
    stored = PLS.load(Path(__file__).with_name("pls_format_1.safetensors"))
    np.testing.assert_allclose(stored.predict(x_dev), PLS(3).fit(x, y).predict(x_dev))


def test_load_rejects_other_class_and_truncated_file(tmp_path):
    path = tmp_path / "probe.safetensors"
    PCA(2).fit(*make_problem()[:2]).save(path)
    with pytest.raises(ValueError, match="holds PCA, not PLS"):
        PLS.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        PCA.load(path)


def test_fit_rejects_degenerate_data():
    x, y, *_ = make_problem()
    with pytest.raises(ValueError, match="target is constant"):
        PLS().fit(x, 0 * y + 7)
    with pytest.raises(ValueError, match="minimum of 3"):
        PLS().fit(x[:2], y[:2])
    with pytest.raises(ValueError, match="same activations"):
        PLS().fit(0 * x + 0.1, y)


def test_predict_and_sweep_reject_invalid_arguments():
    x, y, *_ = make_problem()
    probe = PLS(3).fit(x, y)
    with pytest.raises(ValueError, match="k == 4, must be <= 3"):
        probe.predict(x, k=4)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        probe.sweep(x, y[:1])
    for invalid_target in (np.zeros_like(y), np.append(y[1:], np.nan), np.append(y[1:], np.inf)):
        with pytest.raises(ValueError, match="finite, non-zero range"):
            probe.sweep(x, invalid_target)


def test_curve_recovers_arc_and_its_plane(tmp_path):
    rng = np.random.default_rng(0)
    plane = np.linalg.qr(rng.normal(size=(10, 2))).Q.T  # [2, 10]
    y = rng.uniform(0, 3, 2000)

    def compute_arc(angles):
        return 5 + np.column_stack([np.cos(angles), np.sin(angles)]) @ plane

    x = compute_arc(y) + 0.05 * rng.normal(size=(2000, 10))
    Curve(0, 3, bandwidth=0.1, rank=2).fit(x, y).save(tmp_path / "curve")
    curve = Curve.load(tmp_path / "curve")
    angles = np.array([0, 0.7, 1.5, 3])
    np.testing.assert_allclose(curve.at(angles), compute_arc(angles), atol=0.04)
    np.testing.assert_allclose(curve.at(angles, 3) - curve.mean_, 3 * (curve.at(angles) - curve.mean_))
    np.testing.assert_allclose(curve.basis_.T @ curve.basis_, plane.T @ plane, atol=0.02)


def test_curve_is_finite_between_distant_values():
    curve = Curve(0, 1000, bandwidth=1, rank=1).fit(np.eye(3), [0, 1, 1000])
    assert np.isfinite(curve.points_).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": 1700, "high": 2000}, "they span 0 to 1000"),
        ({"low": 5, "high": 5}, "got low=5, high=5"),
        ({"bandwidth": 0}, "got bandwidth=0"),
        ({"rank": 41}, "rank == 41, must be <= 40"),
    ],
)
def test_curve_rejects_invalid_parameters(options, message):
    curve = Curve(0, 1000, bandwidth=1, rank=1).set_params(**options)
    with pytest.raises(ValueError, match=message):
        curve.fit(np.eye(3), [0, 1, 1000])
