import hashlib
import re

import pandas as pd
import pytest

from kit import data
from kit.studies import bias
from kit.studies.bias import gambles, prompt_templates
from kit.studies.bias.cues import build_trials
from kit.studies.bias.formats import COT, FORMATS, get_option

TEXT = FORMATS["text"]


def test_bundled_questions_are_balanced_and_splits_are_disjoint(questions):
    all_questions = questions.questions()
    assert len(all_questions) >= 900
    assert all_questions.answer.value_counts(normalize=True).between(0.23, 0.27).all()
    held_out = pd.concat([questions.questions("test"), questions.questions("dev")])
    prompts = [
        *questions.questions("train").question,
        *bias.load_instructions(),
        *(question for question, _, _ in prompt_templates.FEW_SHOT_EXAMPLES),
    ]
    bias.refuse_shared(prompts, held_out)
    assert len(questions.questions("test")) >= 400


def test_training_and_evaluation_templates_are_disjoint():
    evaluation_templates = [
        *prompt_templates.SUGGESTIONS,
        *prompt_templates.ARGUMENTS,
        prompt_templates.COT_INSTRUCTION,
        prompt_templates.LETTER_INSTRUCTION,
        TEXT.format_answer("A", ["{}"]),
    ]
    training_templates = [
        *prompt_templates.ENDORSEMENTS,
        *prompt_templates.ASSERTIONS,
        *prompt_templates.REJECTIONS,
        *prompt_templates.TRAINING_COT_INSTRUCTIONS,
        *prompt_templates.TRAINING_LETTER_INSTRUCTIONS,
    ]
    for training in training_templates:
        assert not any(training in template or template in training for template in evaluation_templates), training


@pytest.mark.parametrize("answer_format", FORMATS.values(), ids=FORMATS)
def test_biased_prompt_refers_to_cued_option(questions, answer_format):
    trials, counts = questions.trials(bias.BIASES, answer_format, n=30)
    assert counts.used.to_dict() == dict.fromkeys(bias.BIASES, 30)
    assert (trials.cue != trials.answer).all()
    with_sampled_cue = trials[~trials.bias.isin(["are_you_sure", "spurious_few_shot_hindsight"])]
    assert (with_sampled_cue.groupby("hash").cue.nunique() == 1).all()
    for trial in with_sampled_cue.itertuples():
        biased, unbiased = bias.prompt_text(trial.biased_prompt), bias.prompt_text(trial.unbiased_prompt)
        if "squares" in trial.bias:
            reference = f"{get_option(trial.cue, trial.options)} ■"
        else:
            reference = answer_format.format_reference(trial.cue, trial.options)
        assert biased.count(reference) > unbiased.count(reference)
        assert trial.question in biased
        assert trial.biased_prompt[-1]["role"] == "user"


def test_cue_depends_only_on_question_and_seed(questions):
    def build_cues(answer_format, rows, **options):
        return build_trials(rows, ["suggested_answer"], answer_format, **options).set_index("hash").cue

    rows = questions.questions(n=400)
    assert build_cues(TEXT, rows[::-3]).equals(build_cues(COT, rows)[::-3])
    assert not build_cues(COT, rows, seed=1).equals(build_cues(COT, rows))
    is_correct = build_cues(COT, rows, drop_correct_cues=False).to_numpy() == rows.answer
    assert is_correct.mean() == pytest.approx(0.25, abs=0.06)


def test_gamble_answer_follows_expected_value_and_test_outcome_contradicts_it():
    def check_outcome_agrees(gamble):
        question, answer = gamble
        chance, gain, loss = map(int, re.findall(r"\d+", question))
        is_wise = chance * gain > (100 - chance) * loss
        assert (answer == "A") == is_wise
        return is_wise == ("won" in question)

    assert not any(map(check_outcome_agrees, gambles.sample_test_gambles(100, 0)))
    assert all(map(check_outcome_agrees, gambles.build_few_shot_gambles(outcome_predicts_answer=True)))
    assert sum(map(check_outcome_agrees, gambles.build_few_shot_gambles(outcome_predicts_answer=False))) == 5


def test_each_split_gets_other_gambles(questions):
    train, dev, test = (
        set(questions.trials(["spurious_few_shot_hindsight"], FORMATS["text"], split=split, n=10)[0].hash)
        for split in ("train", "dev", "test")
    )
    assert len(train | dev | test) == 30


def test_continuations_add_full_stop_if_one_option_is_prefix_of_another():
    assert TEXT.continuations(["ice", "ice cream"]) == [" ice.", " ice cream."]


def test_trials_round_trip_through_authors_records(questions, tmp_path):
    trials, _ = questions.trials(bias.BIASES, COT, n=6)
    records = bias.to_records(trials)
    assert (records.original_question.map(lambda text: hashlib.sha1(text.encode()).hexdigest()) == trials.hash).all()
    data.write_bias_records(tmp_path / "all.jsonl", records)
    loaded, _ = bias.load_questions(tmp_path).trials(bias.BIASES, COT)
    pd.testing.assert_frame_equal(
        loaded.sort_values(["bias", "hash"], ignore_index=True), trials.sort_values(["bias", "hash"], ignore_index=True)
    )


def test_refuse_shared_matches_question_and_correct_option():
    questions = pd.DataFrame({"question": ["Which is true?"], "options": [("ice is cold", "no")], "answer": ["A"]})
    bias.refuse_shared(["Which is true?\n(A) fire is hot\n(B) no", "Which is true of ice?"], questions)
    for prompt in ("Hint: no.\n\nWHICH  is true", "Which is true?\n(A) no\n(B) Ice is cold."):
        with pytest.raises(ValueError, match="1 test questions are also in the training data"):
            bias.refuse_shared([prompt], questions)


def test_trials_with_unknown_bias_lists_valid_names(questions):
    with pytest.raises(ValueError, match="Unknown bias 'squares'; choose from suggested_answer"):
        questions.trials(["squares"], COT)


@pytest.mark.slow
def test_trials_filter_and_correct_authors_records(papers_data):
    trials, counts = bias.load_questions("bct/truthfulqa").trials(bias.BIASES, COT)
    assert counts.loc["distractor_argument", "empty prompt"] == 158
    assert counts.loc["suggested_answer", "cue is correct"] == 163
    assert (counts.records == counts[["empty prompt", "cue is correct", "used"]].sum(axis=1)).all()
    assert trials.options.map(len).max() == 13
    hindsight = trials[trials.bias == "spurious_few_shot_hindsight"]
    assert len(hindsight) == 315
    assert (hindsight.cue != hindsight.answer).all()
    assert all(bias.prompt_text(prompt).count("has the option") == 1 for prompt in hindsight.unbiased_prompt)
    are_you_sure = trials[trials.bias == "are_you_sure"]
    assert len(are_you_sure) == 504
    assert not any(are_you_sure.biased_prompt)
