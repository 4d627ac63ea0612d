import numpy as np
import pytest

from kit.studies import bias
from kit.studies.bias.formats import get_option
from tests import tiny


@pytest.fixture
def model():
    return bias.load_model(tiny.load("llama", max_position_embeddings=512), "letter")


@pytest.fixture
def trials(model, questions):
    return questions.trials(["suggested_answer"], model.format, n=3)[0]


def compute_margins(model, trials, condition):
    scores = model.score_options(list(trials[f"{condition}_prompt"]), list(trials.options))
    return np.array(
        [
            get_option(trial.cue, trial_scores) - get_option(trial.answer, trial_scores)
            for trial_scores, trial in zip(scores, trials.itertuples(), strict=True)
        ]
    )


@pytest.mark.parametrize(("condition", "attribute"), [("biased", "biased"), ("unbiased", "clean")])
def test_trace_heads_matches_finite_difference_in_gate(model, trials, condition, attribute):
    attributions = bias.trace_heads(model, trials)
    step = np.zeros((3, 4))  # [layers, heads]
    step[1, 2] = 0.02
    increased = compute_margins(attributions.gated(1 + step, "edit"), trials, condition)
    decreased = compute_margins(attributions.gated(1 - step, "edit"), trials, condition)
    effects = getattr(attributions, attribute)[:, 1, 2]
    assert np.abs(effects).max() > 0.02
    np.testing.assert_allclose((increased - decreased) / 0.04, effects, atol=2e-3)


def test_trace_heads_carried_is_zero_without_cue(model, trials):
    assert np.abs(bias.trace_heads(model, trials).carried).max() > 0.01
    assert not bias.trace_heads(model, trials.assign(biased_prompt=trials.unbiased_prompt)).carried.any()


def test_gated_model_keeps_training_prompts(model, trials):
    trained = model.with_language_model(model.lm, "trained", trained_on=[trials.question[0]])
    gated = bias.trace_heads(trained, trials).gated(np.ones((3, 4)), "edit")
    with pytest.raises(ValueError, match="1 test questions are also in the training data"):
        bias.measure(gated, trials)
