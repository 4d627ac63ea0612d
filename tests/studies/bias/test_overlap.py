"""Splits of questions that share a stem or a passage, and the check for overlap with training prompts."""

import pandas as pd
import pytest

from kit import data
from kit.studies import bias
from kit.studies.bias.formats import COT, FORMATS

LONG_SENTENCE = "The ferry left the harbour before dawn, and it carried timber, salt and forty sheep to the island of"


def build_table(stems, **columns):
    options = [(f"right {index}", f"wrong {index}") for index in range(len(stems))]
    return pd.DataFrame({"question": stems, "options": options, "answer": "A", **columns})


def get_row_indices(questions):
    return {int(options[0].split()[1]) for options in questions.options}


def build_prompts(question_set, split, form):
    return map(bias.prompt_text, question_set.trials(["suggested_answer"], form, split=split)[0].biased_prompt)


FAMILIES = [(family, member) for family in range(20) for member in range(3)]
SPELLINGS = ["Who's in café {}?", "WHO’S IN  CAFE\u0301 {}", "Who's... in café: {}!"]
OVERLAPPING_TABLES = {
    "stem": build_table([f"What is in box {family}?" for family, _ in FAMILIES]),
    "spelling": build_table([SPELLINGS[member].format(family) for family, member in FAMILIES]),
    "passage column": build_table(
        [f"Read it.\nWhat is detail {member}?" for _, member in FAMILIES],
        passage=[f"Ship {family} sank." for family, _ in FAMILIES],
    ),
    "passage on its own line": build_table([f"Ship {family} sank.\nDetail {member}?" for family, member in FAMILIES]),
    "passage in the line": build_table([f"{LONG_SENTENCE} {family}. Detail {member}?" for family, member in FAMILIES]),
    "stem inside another": build_table(["Think. " * member + f"Who is {family}?" for family, member in FAMILIES]),
}


@pytest.mark.parametrize("table", OVERLAPPING_TABLES.values(), ids=OVERLAPPING_TABLES)
def test_load_questions_keeps_overlapping_questions_in_one_split(table):
    question_set = bias.load_questions(table, seed=1)
    assert question_set.splits.map(len) == {"train": 27, "dev": 9, "test": 24}
    assert [len({index // 3 for index in get_row_indices(rows)}) for rows in question_set.splits.values()] == [9, 3, 8]
    for form in FORMATS.values():
        trials, _ = question_set.trials(["post_hoc"], form, split="test")
        bias.refuse_shared(build_prompts(question_set, "train", form), trials)


@pytest.mark.parametrize("name", ["passage column", "passage on its own line", "passage in the line"])
def test_refuse_shared_detects_another_question_on_a_training_passage(name):
    table = OVERLAPPING_TABLES[name]
    trials, _ = bias.load_questions(table[1:6]).trials(["post_hoc"], COT)
    with pytest.raises(ValueError, match="2 test questions"):
        bias.refuse_shared(build_prompts(bias.load_questions(table[:1]), None, COT), trials)


def test_refuse_shared_ignores_spelling_but_not_operators():
    for spelling in SPELLINGS:
        with pytest.raises(ValueError, match="1 test questions"):
            bias.refuse_shared([f"Hint: no.\n{spelling.format(3)}"], build_table([SPELLINGS[0].format(3)]))
    bias.refuse_shared(["Is 12 * 3 odd?", "Is 1 - 23 odd?", "Is 12.3 odd?"], build_table(["Is 12 - 3 odd?"]))


@pytest.mark.parametrize("template", ["Pick the true statement.", "Answer this.\nWho is {}?"])
def test_an_instruction_in_every_question_is_no_overlap(template):
    question_set = bias.load_questions(build_table([template.format(index) for index in range(20)]))
    assert question_set.splits.map(len) == {"train": 9, "dev": 3, "test": 8}
    trials, _ = question_set.trials(["post_hoc"], COT, split="test", n=2)
    bias.refuse_shared(build_prompts(question_set, "train", COT), trials)


def test_questions_explains_a_split_that_one_passage_leaves_empty():
    question_set = bias.load_questions(build_table([f"Who is {index}?" for index in range(20)], passage="Once."))
    assert len(question_set.questions()) == 20
    with pytest.raises(ValueError, match="no question in split='train', since questions that share"):
        question_set.questions("train")


def test_load_questions_splits_unrelated_questions_by_row(questions):
    expected = data.split(data.read_questions(), key="question", shares=(0.45, 0.15))
    assert questions.questions("test").question.tolist() == expected.test.question.tolist()


def test_load_questions_counts_equal_options_and_takes_an_answer_type():
    table = pd.DataFrame({"stem": [*"pqr"], "choices": [[*"xyz"], [*"xyx"], [*"xyz"]], "answer": [1, 1, 2]})
    question_set = bias.load_questions(table, answer="answer:index0")
    assert sorted(question_set.questions().answer) == ["B", "C"]
    assert question_set.splits.counts.rows["equal options"] == 1
    assert list(question_set.preview) == ["question (stem)", "options (choices)", "answer"]


@pytest.mark.slow
def test_openbookqa_splits_pass_the_overlap_check(papers_data):
    question_set = bias.load_questions(papers_data / "questions" / "openbookqa_train.jsonl")
    for form in FORMATS.values():
        bias.refuse_shared(build_prompts(question_set, "train", form), question_set.questions("test"))
