"""The claims of the dial and of the clean edits, on null data and with a planted effect."""

import re
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import kit
from kit.hooks import Span
from kit.scorers import Verdict
from kit.studies import numeric
from kit.studies.numeric import patching
from kit.views import InputError
from tests import tiny
from tests.notebooks.in_process import NULL_SEEDS, count_holding_claims, run_cells

ENTITY_COUNT = 150
DIAL_CLAIM = "the chosen dial has a lower median error than every control"
SHIFT_CLAIM = "the chosen direction shifts birth year by more than a random direction moves it"
NAME_PATTERN = re.compile(r"\b(?:[bcdfghjklmnpqrstvwxz]{6}|Ada)\b")
QUESTIONS = pd.DataFrame(
    [
        ("value", "train", "In what year was {} born, then?"),
        ("value", "dev", "In what year was {} born, please?"),
        ("value", "test", "In what year was {} born, exactly?"),
        ("statement", "dev", "{}: {value}."),
        ("country", "train", "Is {} from"),
        ("country", "test", "In {} is"),
        ("country", "test", "In  {} is"),
        ("gender", "test", "Was {} a"),
        ("gender", "test", "Was  {} a"),
        ("century", "test", "Century of {}:"),
    ],
    columns=["attribute", "split", "prompt"],
).assign(property="birth year")


@pytest.fixture
def lm(monkeypatch):
    model = tiny.load("llama")
    monkeypatch.setattr(kit, "load", lambda *args, **options: model)
    return model


def draw_names(rng):
    return ["".join(letters) for letters in rng.choice(list("bcdfghjklmnpqrstvwxz"), (ENTITY_COUNT, 6))]


@pytest.fixture
def run_dial(lm, monkeypatch, tmp_path):
    """Run the dial on a tiny model whose answer is a linear readout of the name's last token.

    The answer's noise grows with the size of the edit, since calibration could otherwise scale any direction to a dial.
    """

    def run(seed, *, is_shuffled=False, uses_edits=True, **parameters):
        rng = np.random.default_rng(seed)

        def read_activations(prompts, edits=()):
            spans = [Span(chars=NAME_PATTERN.search(prompt).span()) for prompt in prompts]
            return lm.read(prompts, numeric.site(1), at=spans, edits=edits).numpy()

        names = draw_names(rng)
        x = read_activations(numeric.load_property("people").fill(names)[0])
        x_mean = x.mean(0)
        axis = np.linalg.svd(x - x_mean, full_matrices=False).Vh[0]
        weights = axis / (x @ axis).std()
        years = 1850 + 90 * (x - x_mean) @ weights

        def ask(lm, prop, prompts, *, edits=(), **options):
            unedited, edited = read_activations(prompts), read_activations(prompts, edits)
            scores = ((edited if uses_edits else unedited) - x_mean) @ weights
            edit_sizes = np.linalg.norm(edited - unedited, axis=1) * np.linalg.norm(weights)
            return pd.DataFrame({"answer": rng.normal(1850 + 90 * scores, 5 + 10 * edit_sizes)})

        monkeypatch.setattr(numeric, "ask", ask)
        table = pd.DataFrame({"name": names, "birth_year": rng.permutation(years) if is_shuffled else years})
        sizes = {"train_size": 90, "dev_size": 5, "test_size": 15, "n_targets": 2, "n_settings": 9}
        options = {"data": table, "questions": QUESTIONS, "curves": {"curve": [4, 0.1, 1.5]}, "seed": seed}
        return run_cells("beyond/01_dial", tmp_path, **options | sizes | parameters)

    return run


@pytest.mark.parametrize(
    "null",
    [
        pytest.param({"is_shuffled": True}, id="shuffled values", marks=pytest.mark.slow),
        pytest.param({"uses_edits": False}, id="edits ignored", marks=pytest.mark.trial),
    ],
)
def test_dial_claims_rarely_hold_on_null_data(run_dial, null):
    recorders = [run_dial(seed, **null) for seed in NULL_SEEDS]
    assert all(np.isfinite(recorder.values["error_ratio"]).all() for recorder in recorders)
    assert max(count_holding_claims(recorders).values()) <= 1


@pytest.mark.slow
def test_dial_reaches_planted_values_and_validates_widget_input(run_dial):
    recorder = run_dial(0)
    assert recorder.verdicts[DIAL_CLAIM] is Verdict.HOLDS
    assert recorder.values["median_error"].n == 15  # entities, not their 30 targets

    compare_answers = recorder.namespace["compare_answers"]
    assert compare_answers("Ada", 1850.0).dial.tolist() == ["off", "1850"]
    with pytest.raises(InputError, match="Type a shorter name"):
        compare_answers("x" * 500, 1850.0)


@pytest.mark.slow
def test_kept_counts_unchanged_answers_among_consistent_ones(run_dial, lm, monkeypatch):
    """Country is consistent and any edit changes it. Gender is consistent for some names, and never changes."""

    def generate(prompts, *args, edits, **options):
        return [build_reply(prompt, bool(edits)) for prompt in prompts]

    def build_reply(prompt, is_edited):
        if "Century" in prompt:
            return " nineteenth-century"
        if "In " in prompt:
            return " the United States." if is_edited else " the United Kingdom."
        return " woman, and" if "Was  " in prompt and NAME_PATTERN.search(prompt)[0] < "n" else " man."

    monkeypatch.setattr(lm, "generate", generate)
    recorder = run_dial(0)
    values, namespace = recorder.values, recorder.namespace
    gender_count = sum(name >= "n" for name in namespace["test_names"])
    assert 0 < gender_count < 15
    assert (values["consistent_count"], values["consistent_count_new_attributes"]) == (15 + gender_count, gender_count)
    assert values["kept"].value == pytest.approx(gender_count / (15 + gender_count))
    assert values["kept_new_attributes"].value == values["kept_prompt"].value == 1
    assert recorder.verdicts["it keeps over 90% of the consistent answers"] is Verdict.FAILS

    first_targets = namespace["results"]["unseen"][namespace["best_dial"]].groupby("name").target.first()
    assert namespace["consistent"].target.tolist() == first_targets[namespace["consistent"]["name"]].tolist()
    assert values["century"].value == pytest.approx(first_targets.between(1801, 1900).mean())


@pytest.mark.slow
def test_training_lowers_value_loss_without_held_out_names_or_phrasings(run_dial, lm, monkeypatch):
    monkeypatch.setattr(lm, "score", Mock(wraps=lm.score))
    namespace = run_dial(0, steps=20, batch_size=4, trained_depths=[0, 1], isolation_weight=0).namespace
    trained_prompts = [prompt for call in lm.score.call_args_list for prompt in call.args[0]]
    assert {NAME_PATTERN.search(prompt)[0] for prompt in trained_prompts} <= set(namespace["prop"].train.label)
    trained_phrasings = {NAME_PATTERN.sub("{}", prompt).strip() for prompt in trained_prompts}
    assert trained_phrasings == {namespace["fitted_phrasing"].strip(), *QUESTIONS.query("split == 'train'").prompt}

    trials = namespace["build_trials"](namespace["test_names"], [namespace["fitted_phrasing"] + " "])
    prompts, edits = namespace["apply_trained_edit"](trials)
    options = [[f"{target:g}"] for target in trials.target]
    assert (lm.score(prompts, options, edits=edits) - lm.score(prompts, options)).mean() > 1


@pytest.mark.slow
def test_dial_reads_questions_in_any_letter_case(run_dial):
    questions = QUESTIONS.assign(split=QUESTIONS.split.str.title(), property="Birth Year").rename(columns=str.upper)
    assert run_dial(0, questions=questions).namespace["train_phrasings"][1:] == [" In what year was {} born, then?"]


@pytest.mark.parametrize("cells", [{"split": "validation"}, {"split": None}, {"prompt": None}, {"attribute": None}])
def test_dial_rejects_invalid_question_row(tmp_path, cells):
    questions = pd.concat([QUESTIONS, QUESTIONS[:1].assign(prompt="{} was born in").assign(**cells)])
    with pytest.raises(ValueError, match="of questions needs an attribute, a prompt, and train, dev or test"):
        run_cells("beyond/01_dial", tmp_path, questions=questions)


def test_dial_rejects_test_phrasing_that_is_also_trained_on(tmp_path):
    questions = pd.concat([QUESTIONS, QUESTIONS[:1].assign(split="test")])
    with pytest.raises(ValueError, match="must occur once, got ' In what year was"):
        run_cells("beyond/01_dial", tmp_path, questions=questions)


@pytest.fixture
def run_clean_edits(lm, monkeypatch, tmp_path):
    """Run the clean edits on synthetic activations, from which each answer reads one direction, with noise."""

    def run(seed, *, cosine=0.6, slope=200, side_damage=0):
        rng = np.random.default_rng(seed)
        scores = pd.Series(rng.normal(size=ENTITY_COUNT), draw_names(rng))
        first_axis, second_axis = np.eye(lm.d_model)[:2]
        readers = {"birth year": first_axis, "death year": cosine * first_axis + np.sqrt(1 - cosine**2) * second_axis}

        def represent(lm, prop, names, layer):
            signal = np.outer(scores[names], sum(readers.values()))
            return {(layer, "last"): torch.tensor(rng.normal(signal, 0.1))}

        def ask(lm, prop, names, *, edits=(), **options):
            vectors = edits[0].value if edits else np.zeros((len(names), lm.d_model))
            damage = side_damage * vectors.any(1) * (prop.name == "death year")
            means = 1850 + 90 * scores[names].to_numpy() + slope * vectors @ readers[prop.name] + damage
            return pd.DataFrame({"name": list(names), "text": "", "answer": rng.normal(means, 3)})

        def compute_gradients(lm, prop, names, locus):
            return rng.normal(readers[prop.name], 0.01, (len(names), lm.d_model))

        monkeypatch.setattr(numeric, "represent", represent)
        monkeypatch.setattr(numeric, "sensitivities", compute_gradients)
        monkeypatch.setattr(numeric, "ask", ask)
        monkeypatch.setattr(patching, "ask", ask)
        table = pd.DataFrame({"name": scores.index, "born": 1850 + 90 * scores.array, "died": 1920 + 90 * scores.array})
        entries = {"move": {"data": table, "value": "born"}, "keep": {"data": table, "value": "died"}}
        sizes = {"dev_size": 6, "test_size": 20, "scales": [0.1, 0.3, 0.8]}
        return run_cells("beyond/02_clean_edits", tmp_path, seed=seed, **entries, **sizes)

    return run


@pytest.mark.trial
def test_clean_edit_claims_rarely_hold_if_edits_are_ignored(run_clean_edits):
    recorders = [run_clean_edits(seed, slope=0) for seed in NULL_SEEDS]
    assert all(np.isfinite(recorder.values["shift_over_random"]).all() for recorder in recorders)
    assert max(count_holding_claims(recorders).values()) <= 1


@pytest.mark.trial
def test_side_effect_claims_rarely_hold_if_both_answers_read_one_direction(run_clean_edits):
    recorders = [run_clean_edits(seed, cosine=1) for seed in NULL_SEEDS]
    assert all(np.isfinite(recorder.values["side_effect_ratio"]).all() for recorder in recorders)
    counts = count_holding_claims(recorders)
    assert counts.pop(SHIFT_CLAIM) == len(NULL_SEEDS)
    assert max(counts.values()) <= 1


@pytest.mark.slow
def test_planted_clean_direction_is_found(run_clean_edits):
    assert list(run_clean_edits(0).verdicts.values()) == [Verdict.HOLDS] * 3


@pytest.mark.slow
def test_side_shift_counts_equal_damage_at_both_strengths(run_clean_edits):
    recorder = run_clean_edits(0, side_damage=90)
    assert recorder.values["side_shift"].value == pytest.approx(180, abs=10)  # the standard error is 2
    assert [statement for statement, verdict in recorder.verdicts.items() if verdict] == [SHIFT_CLAIM]
