import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax

from kit.probes import Head, behaviour

given_seed_and_class_count = given(st.integers(0, 10**6), st.integers(2, 6))


def create_random_problem(seed, class_count):
    """Return a head, and representations [9, 7] before and after an intervention."""
    rng = np.random.default_rng(seed)
    head = Head(rng.normal(size=(class_count, 7)), rng.normal(size=class_count), list("abcdef")[:class_count])
    h_before, h_after = rng.normal(size=(2, 9, 7))
    return head, h_before, h_after


@given_seed_and_class_count
def test_project_is_idempotent_and_preserves_pairwise_odds(seed, class_count):
    head, h, _ = create_random_problem(seed, class_count)
    projected = head.project(h, "a", "b")
    np.testing.assert_allclose(head.project(projected, "b", "a"), projected, atol=1e-9)
    np.testing.assert_allclose(h @ head.projector("a", "b"), projected, atol=1e-9)
    expected = softmax(head.logits(h)[:, :2], axis=1)
    np.testing.assert_allclose(softmax(head.logits(projected)[:, :2], axis=1), expected, atol=1e-9)


@given_seed_and_class_count
def test_behaviour_and_power_match_definitions(seed, class_count):
    head, h, h_after = create_random_problem(seed, class_count)
    delta, margin = behaviour(head.logits(h), head.logits(h_after))
    power = head.power(h)
    for row in range(len(h)):
        p, q = softmax(head.logits(h[row])), softmax(head.logits(h_after[row]))
        fact = p.argmax()
        assert np.isnan([delta[row, fact], margin[row, fact], power[row, fact]]).all()
        for foil in set(range(class_count)) - {fact}:
            u = head.weight[fact] - head.weight[foil]
            projected = softmax(head.logits(np.outer(u, u) @ h[row] / (u @ u)))
            expected = (
                p[fact] / (p[fact] + p[foil]) - q[fact] / (q[fact] + q[foil]),
                u @ (h[row] - h_after[row]),
                (rel_entr(p, projected) + rel_entr(projected, p)).sum(),
            )
            assert (delta[row, foil], margin[row, foil], power[row, foil]) == pytest.approx(expected, abs=1e-8)


def test_behaviour_keeps_precision_on_confident_rows():
    delta, _ = behaviour([[60.0, 0.0]], [[50.0, 0.0]])
    assert 0 < delta[0, 1] == pytest.approx(np.exp(-50), rel=1e-3)


def test_head_rejects_invalid_contrasts():
    head = Head([[1, 0], [1, 0], [0, 1]], [0, 1, 0], ["Yes", "no", "maybe"])
    with pytest.raises(ValueError, match="are both 'Yes'"):
        head.direction("Yes", "yes")
    with pytest.raises(ValueError, match="Unknown label 0; choose from 'Yes'"):
        head.direction("Yes", 0)
    with pytest.raises(ValueError, match="same weights"):
        head.power([[1, 0]])
