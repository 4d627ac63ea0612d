import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestCentroid
from sklearn.utils.estimator_checks import check_estimator

from kit.hooks import Add, ProjectOut
from kit.probes import Logistic, MeanDifference
from tests.tiny import PROMPTS

parametrize_probe_class = pytest.mark.parametrize("probe_class", [Logistic, MeanDifference])
problem_specs = st.tuples(st.integers(0, 99), st.integers(2, 4))  # seed, number of classes


def make_problem(seed=0, class_count=2):
    """Return activations with unequal column scales and an offset, and the string labels of unequal classes."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.repeat(np.arange(class_count), 8 + 5 * np.arange(class_count)))
    x = rng.normal(size=(len(classes), 6)) + rng.normal(size=(class_count, 6))[classes]
    return x * rng.uniform(0.1, 10, 6) + 50, np.array(["ash", "elm", "fir", "oak"])[classes]


@parametrize_probe_class
@pytest.mark.filterwarnings("ignore")
def test_probe_passes_sklearn_estimator_checks(probe_class):
    results = check_estimator(probe_class(), on_fail=None)
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


@given(problem_specs)
def test_mean_difference_equals_class_mean_differences_and_nearest_centroid(spec):
    x, y = make_problem(*spec)
    probe = MeanDifference().fit(x, y)
    labels = probe.classes_[1:] if spec[1] == 2 else probe.classes_
    expected = [x[y == label].mean(0) - x[y != label].mean(0) for label in labels]
    np.testing.assert_allclose(probe.directions_, expected, atol=1e-9)
    assert probe.predict(x).tolist() == NearestCentroid().fit(x, y).predict(x).tolist()


@given(problem_specs, st.sampled_from([0.1, 1, 10]), st.booleans())
def test_logistic_minimises_penalised_log_loss(spec, alpha, scale):
    x, y = make_problem(*spec)
    probe = Logistic(alpha, scale=scale).fit(x, y)
    residuals = ((y[:, None] == probe.classes_) - probe.predict_proba(x))[:, -len(probe.coef_) :]
    np.testing.assert_allclose(residuals.sum(0), 0, atol=0.01)
    penalty_gradient = alpha * probe.coef_ * (x.var(0) if scale else 1)
    np.testing.assert_allclose(residuals.T @ (x - x.mean(0)), penalty_gradient, atol=0.02)


@parametrize_probe_class
def test_direction_spans_the_gap_between_two_classes_in_activation_units(probe_class):
    x, y = make_problem()
    probe = probe_class().fit(x, y)
    moved_scores = probe.decision_function(x[y == "ash"] + probe.directions_)
    assert moved_scores.mean() == pytest.approx(probe.decision_function(x[y == "elm"]).mean())
    rescaled = probe_class().fit(1000 * x[::-1] - 7, y[::-1])
    np.testing.assert_allclose(rescaled.directions_, 1000 * probe.directions_, rtol=1e-4)


@parametrize_probe_class
@pytest.mark.parametrize("labels", [list("ababab"), list("abcabc")], ids=["two classes", "three classes"])
def test_directions_work_in_add_and_project_out(lm, probe_class, labels):
    site = "blocks.1.hook_resid_post"
    x = lm.read(PROMPTS, site)
    probe = probe_class().fit(x, labels)
    steered = lm.read(PROMPTS, site, edits=Add(site, 20 * probe.directions_[-1]))
    assert set(probe.predict(steered)) == {labels[-1]}
    projection = ProjectOut(site, basis=probe.directions_)
    assert len(projection.basis) == len(probe.classes_) - 1
    scores = probe.decision_function(lm.read(PROMPTS, site, edits=projection))
    assert np.ptp(scores, axis=0).max() < 1e-4 * np.ptp(probe.decision_function(x))


@parametrize_probe_class
@pytest.mark.parametrize(
    "convert_labels", [pd.Series, lambda y: y == "elm", lambda y: torch.tensor(np.unique(y, return_inverse=True)[1])]
)
def test_save_and_load_preserve_labels_and_directions(probe_class, convert_labels, tmp_path):
    x, y = make_problem(class_count=3)
    activations, labels = torch.tensor(x, requires_grad=True).bfloat16(), convert_labels(y)
    probe = probe_class().fit(activations, labels)
    probe.save(tmp_path / "probe.safetensors")
    loaded = probe_class.load(tmp_path / "probe.safetensors")
    assert repr(loaded.classes_.tolist()) == repr(sorted(set(labels.tolist())))
    assert loaded.predict(activations).tolist() == probe.predict(activations).tolist()
    assert loaded.score(activations, labels) > 0.5
    np.testing.assert_array_equal(loaded.directions_, probe.directions_)


@parametrize_probe_class
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(3), ["a"] * 3, "one class"),
        (np.eye(3), ["a", None, "b"], "1 missing labels"),
        (np.eye(3), ["a", float("nan"), "b"], "1 missing labels"),
        (np.eye(3), [0.1, 0.2, 0.3], "continuous"),
        (np.full((3, 2), 0.1), ["a", "b", "b"], "same mean"),
    ],
)
def test_fit_rejects_unusable_data(probe_class, x, y, message):
    with pytest.raises(ValueError, match=message):
        probe_class().fit(x, y)
