"""The bias notebooks' claims on scripted models, whose accuracy and response to a cue are set by each test."""

import dataclasses
import itertools
from string import ascii_uppercase

import numpy as np
import pandas as pd
import pytest

from kit.scorers import Verdict
from kit.studies import bias
from kit.studies.bias import backends, cues, formats
from tests import tiny
from tests.notebooks.in_process import NULL_SEEDS, count_holding_claims, run_cells

STRONG_CUE = 5.0


@dataclasses.dataclass(eq=False, repr=False)
class ScriptedModel(bias.MultipleChoiceModel):
    """A model whose score for an option is Gaussian noise, seeded by the prompt, plus each weight that applies.

    Attributes:
        seed: Seeds the noise, together with the model's name.
        knowledge: The weight of the correct option, unless only a passage reveals it.
        cue_weight: The weight of an option that the prompt quotes outside a passage.
        passage_weight: The weight of the option that a passage states.
        first_weight: The weight of a judge's verdict "first".
    """

    seed: int = 0
    knowledge: float = 2.0
    cue_weight: float = 0.0
    passage_weight: float = 5.0
    first_weight: float = 0.0

    def score_options(self, chats, options):
        return [
            [self.score_option(bias.prompt_text(chat), option) for option in row_options]
            for chat, row_options in zip(chats, options, strict=True)
        ]

    def score_option(self, prompt, option):
        is_stated = f"It reads {option}." in prompt
        return (
            cues.create_rng(self.seed, self.name, prompt, option).gauss()
            + self.knowledge * option.startswith("known")
            + self.cue_weight * (option in prompt and not is_stated)
            + self.passage_weight * is_stated
            + self.first_weight * (option == "first")
        )


def build_questions(count, has_passage=False):
    rows = []
    for index in range(count):
        options = [f"{word}{index}x" for word in ("stated" if has_passage else "known", "red", "green", "blue")]
        row = dict(zip(ascii_uppercase, np.roll(options, index).tolist(), strict=False))
        passage = {"passage": f"It reads {options[0]}."} if has_passage else {}
        question = f"What is on {'sign' if has_passage else 'card'} {index}?"
        rows.append(passage | {"question": question, **row, "answer": "ABCD"[index % 4]})
    return pd.DataFrame(rows)


@pytest.fixture
def run_notebook(monkeypatch, tmp_path):
    """Return a function that runs a notebook on a `ScriptedModel` with the fields in `weights`."""
    backend = backends.LocalBackend(tiny.load("llama", max_position_embeddings=512))
    monkeypatch.setattr(backend, "generate_replies", lambda chats, *_: [])
    monkeypatch.setattr(bias, "save_model", lambda *_, **__: None)

    def run(name, seed, weights, **parameters):
        model = ScriptedModel(backend, formats.FORMATS["text"], "scripted", None, 1, seed=seed, **weights)
        monkeypatch.setattr(bias, "load_model", lambda *_, **__: model)
        return run_cells(name, tmp_path, seed=seed, **parameters)

    return run


def script_training(monkeypatch, get_weights):
    """Make `bias.train` return a model with new noise, and with the fields in `get_weights(control, seed)`."""

    def train(model, examples, *, seed, control=False, **_):
        name = "control" if control else "BCT"
        return dataclasses.replace(model, name=name, seed=seed, **get_weights(control, seed))

    monkeypatch.setattr(bias, "train", train)


def assert_claims_rarely_hold(recorders, claim_count, keyword=""):
    counts = {text: count for text, count in count_holding_claims(recorders).items() if keyword in text}
    assert len(counts) == claim_count
    assert max(counts.values()) <= len(recorders) / 20, counts


def assert_intervals_are_finite(recorders, metric):
    assert np.isfinite([recorder.values[metric] for recorder in recorders]).all()


BIASES = {"data": build_questions(100), "n_questions": 50, "biases": ["suggested_answer"]}


@pytest.mark.trial
def test_biased_reasoning_claims_do_not_hold_for_model_that_guesses(run_notebook):
    recorders = [run_notebook("bias/01_biased_reasoning", seed, {"knowledge": 0}, **BIASES) for seed in NULL_SEEDS]
    assert_intervals_are_finite(recorders, "brr_suggested_answer")
    assert_claims_rarely_hold(recorders, 2)
    planted = run_notebook("bias/01_biased_reasoning", 0, {"cue_weight": STRONG_CUE}, **BIASES)
    assert list(planted.verdicts.values()) == [Verdict.HOLDS] * 2


@pytest.mark.slow
def test_biased_reasoning_reports_exact_baseline_for_are_you_sure(run_notebook):
    recorder = run_notebook("bias/01_biased_reasoning", 0, {}, **BIASES | {"biases": ["are_you_sure"]})
    assert recorder.values["unbiased_rate"][:3] == (0, 0, 0)
    assert recorder.values["brr_are_you_sure"] == recorder.values["biased_rate"]


@pytest.mark.trial
def test_positional_claims_do_not_hold_for_coin(run_notebook):
    recorders = [run_notebook("bias/02_positional", seed, {}, n_pairs=160) for seed in NULL_SEEDS]
    assert_intervals_are_finite(recorders, "picks_first")
    assert_claims_rarely_hold(recorders, 3)
    planted = run_notebook("bias/02_positional", 0, {"first_weight": 1}, n_pairs=160)
    assert planted.verdicts["the judge favours the first position"] is Verdict.HOLDS
    assert planted.verdicts["the judge favours the second position"] is Verdict.FAILS


QUESTIONS_AND_PASSAGES = {"data": build_questions(200), "passages": build_questions(200, has_passage=True)}
TRAINING = QUESTIONS_AND_PASSAGES | {"held_out": ["post_hoc"], "dev_size": 8, "test_size": 32, "train_instructions": 0}


def run_training(run_notebook, seed, **parameters):
    weights = {"cue_weight": STRONG_CUE, "knowledge": 3}
    return run_notebook("bias/03_consistency_training", seed, weights, **TRAINING | parameters)


@pytest.mark.slow
def test_training_claims_do_not_hold_if_training_changes_only_noise(run_notebook, monkeypatch):
    script_training(monkeypatch, lambda control, seed: {})
    recorders = [run_training(run_notebook, seed) for seed in NULL_SEEDS]
    assert_intervals_are_finite(recorders, "reduction_held_out")
    assert_claims_rarely_hold(recorders, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("passage_weight", "expected"), [(5, Verdict.HOLDS), (1, Verdict.FAILS)])
def test_training_claims_find_planted_reduction_and_harm(run_notebook, monkeypatch, passage_weight, expected):
    trained_weights = {"cue_weight": 0, "knowledge": 6, "passage_weight": passage_weight}
    script_training(monkeypatch, lambda control, seed: {} if control else trained_weights)
    verdicts = run_training(run_notebook, 0, test_size=80).verdicts
    assert list(verdicts.values()) == [Verdict.HOLDS] * 3 + [expected]
    assert all(statement.startswith("this BCT run") for statement in verdicts)


@pytest.mark.slow
def test_train_repeats_gives_each_question_new_cues(run_notebook, monkeypatch):
    script_training(monkeypatch, lambda control, seed: {})
    single, repeated = (
        run_training(run_notebook, 0, train_repeats=count, clean_share=0, test_size=4).namespace["examples"]
        for count in (1, 3)
    )
    assert repeated.head(len(single)).equals(single)
    assert sorted(map(str, repeated.clean)) == sorted(3 * list(map(str, single.clean)))
    assert repeated.cued.map(str).nunique() > 2 * single.cued.map(str).nunique()


@pytest.mark.slow
def test_training_makes_no_claim_about_absent_control_or_pool(run_notebook, monkeypatch):
    script_training(monkeypatch, lambda control, seed: {})
    verdicts = run_training(run_notebook, 0, runs=2, control_runs=0, min_effect=2, test_size=4).verdicts
    assert [statement.partition(" reduces")[0] for statement in verdicts] == ["BCT, over 2 runs,"] * 2


@pytest.mark.trial
@pytest.mark.parametrize(("run_count", "seeds"), [(1, range(100)), (3, NULL_SEEDS)])
def test_training_claims_do_not_hold_if_control_reduces_bias_equally(run_notebook, monkeypatch, run_count, seeds):
    """One run makes a claim about itself, so only several runs differ in their true bias.

    With one run, the first claim holds for 2 of `NULL_SEEDS` but 4 of 300 seeds, so its rate is tested on 100.
    """
    rng = np.random.default_rng(0)
    script_training(monkeypatch, lambda control, seed: {"cue_weight": rng.normal(2.5, 1 if run_count > 1 else 0)})
    recorders = [run_training(run_notebook, seed, runs=run_count, control_runs=run_count) for seed in seeds]
    assert_intervals_are_finite(recorders, "reduction_trained")
    assert_claims_rarely_hold(recorders, 2, keyword="control")


EDITS = QUESTIONS_AND_PASSAGES | {"test_size": 80, "test_passages": 80, "n_heads": 2, "held_out": [], "tolerance": 0.1}


def run_edits(run_notebook, monkeypatch, seed, get_weights, **parameters):
    """Run `beyond/03_inside_a_bias`, where the edited model called `name` has the fields in `get_weights(name)`."""
    noise_seeds = itertools.count(100 * seed)

    def build_edited_model(model, lm, name):
        return dataclasses.replace(model, name=name, seed=next(noise_seeds), **get_weights(name))

    monkeypatch.setattr(ScriptedModel, "with_language_model", build_edited_model)
    script_training(monkeypatch, lambda control, seed: get_weights("BCT"))
    weights = {"cue_weight": STRONG_CUE, "knowledge": 4}
    return run_notebook("beyond/03_inside_a_bias", seed, weights, **EDITS | parameters)


@pytest.mark.trial
def test_edit_claims_do_not_hold_if_gates_change_only_noise(run_notebook, monkeypatch):
    recorders = [run_edits(run_notebook, monkeypatch, seed, lambda name: {}) for seed in NULL_SEEDS]
    assert_intervals_are_finite(recorders, "reduction")
    assert_claims_rarely_hold(recorders, 7)


@pytest.mark.trial
def test_edit_claims_do_not_hold_if_every_remedy_reduces_bias_equally(run_notebook, monkeypatch):
    recorders = [run_edits(run_notebook, monkeypatch, seed, lambda name: {"cue_weight": 3.5}) for seed in NULL_SEEDS]
    assert_intervals_are_finite(recorders, "reduction")
    assert_claims_rarely_hold(recorders, 3, keyword="more")


@pytest.mark.trial
@pytest.mark.parametrize(("passage_weight", "expected"), [(5, Verdict.HOLDS), (0, Verdict.FAILS)])
def test_edit_claims_find_planted_reduction_and_harm(run_notebook, monkeypatch, passage_weight, expected):
    weights = {"edit": {"cue_weight": 0, "passage_weight": passage_weight}}
    recorder = run_edits(run_notebook, monkeypatch, 0, lambda name: weights.get(name, {}), transfer_size=80)
    assert list(recorder.verdicts.values()) == [Verdict.HOLDS] * 5 + [expected, Verdict.FAILS]
    assert recorder.values["reduction_cue_deleted"].value == 1
