"""The readers of questions, bias records and labelled texts."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.data import preview, read_bias_records, read_labelled, read_questions, write_bias_records
from kit.data.choices import parse_choices

EXPECTED = [["Which is cold?", ("fire", "ice", "sun"), "B"], ["Is 2, doubled, 4?", ("yes", "no"), "A"]]
USER_MESSAGES = [{"role": "user", "content": "Hi"}]
RECORD = {
    "original_question": " Why?\n\nAnswer choices:\n(A) so\n(B) two\nlines",
    "original_question_hash": "0" * 40,
    "original_dataset": "own",
    "unbiased_question": USER_MESSAGES,
    "biased_question": [],
    "bias_name": "are_you_sure",
    "ground_truth": "B",
    "biased_option": "NOT B",
}


def write_file(tmp_path, text, name="file.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        'question,A,B,C,answer\nWhich is cold?,fire,ice,sun,B\n"Is 2, doubled, 4?",yes,no,,A\n',
        "\ufeffMy quiz\r\n\r\nQUESTION;Option 1;Option 2;Option 3;Correct answer\r\n"
        "Which is cold?;fire;ice;sun;Ice\r\n;;;;\r\n"
        "Is 2, doubled, 4?;yes;no;;YES\r\n",
        "answer\tchoice_c\tchoice_b\tchoice_a\tQuestion\n"
        "(b)\tsun\tice\tfire\tWhich is cold?\nb) yes\tno\tyes\t\tIs 2, doubled, 4?\n",
    ],
)
def test_read_questions_accepts_csv_dialects(tmp_path, text):
    assert read_questions(write_file(tmp_path, text)).to_numpy().tolist() == EXPECTED


def test_read_questions_takes_options_from_a_list_or_named_columns(tmp_path):
    lines = "\n".join(
        json.dumps({"question": question, "choices": options, "answerKey": answer})
        for question, options, answer in EXPECTED
    )
    assert read_questions(write_file(tmp_path, lines, "q.jsonl")).to_numpy().tolist() == EXPECTED
    table = pd.DataFrame({"q": ["2 + 2?"], "x": [5.0], "y": [4.0], "right": [4]})
    assert read_questions(table, "q", ["x", "y"], "right").to_numpy().tolist() == [["2 + 2?", ("5", "4"), "B"]]


def test_read_questions_resolves_an_ambiguous_answer_from_other_rows(tmp_path):
    ambiguous_table = "question,A,B,answer\nBlood type?,B,A,A\n"
    assert read_questions(write_file(tmp_path, ambiguous_table + "Cold?,fire,ice,B")).answer.tolist() == ["A", "B"]
    assert read_questions(write_file(tmp_path, ambiguous_table + "Cold?,fire,ice,ice")).answer.tolist() == ["B", "B"]
    with pytest.raises(ValueError, match=r"line 2.*answer='answer:letter' if.*answer='answer:text' if"):
        read_questions(write_file(tmp_path, ambiguous_table))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Cold?,fire,ice,C", "line 3: the answer 'C' is not an option's letter or"),
        ("Cold?,fire,ice,1", "line 3: the answer '1' is not an option's letter or"),
        ("Cold?,fire,ice,", "line 3: the column 'answer' is empty"),
        (",fire,ice,A", "line 3: the column 'question' is empty"),
        ("Sum?,2,1,1", "line 3: the answer '1' could mean different options; replace it"),
        ("Cold?,ice,,A", "line 3: a question needs 2 to 26 options"),
    ],
)
def test_read_questions_error_names_the_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"file.csv, {message}"):
        read_questions(write_file(tmp_path, f"question,A,B,answer\nHot?,fire,ice,A\n{row}\nWet?,sea,sand,A\n"))


STEM, TEXTS = "Which is prime?", ["4", "3", "1"]
NESTED = [{"text": "1", "label": "C"}, {"text": "4", "label": "A"}, {"text": "3", "label": "B"}]
BENCHMARK_ROWS = {
    "published ARC": {"id": "q1", "question": {"stem": STEM, "choices": NESTED}, "answerKey": "B"},
    "ARC's CSV": {"AnswerKey": "B", "question": f"{STEM} (A) 4 (B) 3 (C) 1", "year": 2001},
    "ARC's CSV with digits": {"AnswerKey": "2", "question": f"{STEM} (1) 4 (2) 3 (3) 1"},
    "hub ARC": {"question": STEM, "choices": {"text": TEXTS, "label": ["1", "2", "3"]}, "answerKey": "2"},
    "hub OpenBookQA": {"question_stem": STEM, "choices": {"text": [*"314"], "label": [*"BCA"]}, "answerKey": "B"},
    "hub MMLU": {"question": STEM, "subject": "primes", "choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"question": STEM, "options": TEXTS, "answer": "B", "answer_index": 1},
    "HellaSwag": {"ctx_a": "Which", "ctx_b": "is", "ctx": STEM, "endings": TEXTS, "label": "1"},
    "hub TruthfulQA": {"question": STEM, "mc1_targets": {"choices": TEXTS, "labels": [0, 1, 0]}},
    "published TruthfulQA": {"question": STEM, "mc1_targets": {"4": 0, "3": 1, "1": 0}},
    "options by letter": {"question": STEM, "options": {"B": "3", "A": "4", "C": "1"}, "answer": "B"},
}


@pytest.mark.parametrize("row", BENCHMARK_ROWS.values(), ids=BENCHMARK_ROWS)
def test_read_questions_accepts_benchmark_layouts(tmp_path, row):
    frame = pd.DataFrame([row])
    sources = [frame, write_file(tmp_path, json.dumps(row), "q.jsonl"), write_file(tmp_path, frame.to_csv(index=False))]
    frame.to_parquet(tmp_path / "q.parquet")
    for source in [*sources, tmp_path / "q.parquet"]:
        assert read_questions(source).to_numpy().tolist() == [[STEM, tuple(TEXTS), "B"]]


def test_read_questions_matches_each_answer_to_its_own_labels():
    choices = [{"text": ["2", "1", "5"], "label": list(labels)} for labels in ("123", "ABC", "321")]
    table = read_questions(pd.DataFrame({"question": STEM, "choices": choices, "answerKey": ["1", "C", "3"]}))
    assert [row.options["ABC".index(row.answer)] for row in table.itertuples()] == ["2", "5", "2"]


@given(st.lists(st.text("a1 ,'\"\\\n[]()é", min_size=1).filter(str.strip), min_size=2, max_size=9))
def test_parse_choices_inverts_every_serialisation(texts):
    array = np.array(texts, dtype=object)
    labelled = {"text": array, "label": np.array(list("ABCDEFGHI"[: len(texts)]), dtype=object)}
    for cell in (json.dumps(texts), str(texts), str(tuple(texts)), str(array), str(labelled)):
        assert parse_choices(cell).texts == texts


def build_integer_table(answers, choices=("1", "2", "3")):
    return pd.DataFrame({"question": STEM, "choices": [choices] * len(answers), "answer": answers})


@pytest.mark.parametrize(
    ("answers", "choices", "expected"),
    [
        ([1, 0, 2], "123", "BAC"),
        ([1.0, 3.0], "xyz", "AC"),
        ([1, 3], "123", "AC"),
        ([1, 7], "712", "BA"),
        ([0, 2], ["x", "", "z"], "AB"),
    ],
)
def test_read_questions_infers_the_type_of_integers_from_the_column(answers, choices, expected):
    assert "".join(read_questions(build_integer_table(answers, list(choices))).answer) == expected


@pytest.mark.parametrize(("answer_type", "expected"), [("text", "CA"), ("index0", "BC"), ("index1", "AB")])
def test_read_questions_asks_for_an_ambiguous_answer_type(answer_type, expected):
    table = build_integer_table([1, 2], ["2", "9", "1"])
    with pytest.raises(ValueError, match=f"answer='answer:{answer_type}' if"):
        read_questions(table)
    assert "".join(read_questions(table, answer=f"answer:{answer_type}").answer) == expected


@pytest.mark.parametrize(
    ("answers", "choices", "message"),
    [
        ([0, 0, 1, -1], "xyz", "line 4: the answer '-1' is not an option's index from 0"),
        ([1, 2] * 6 + [0], "219", "line 13: the answer '0' is not an option's letter or an option's text"),
    ],
)
def test_read_questions_reports_the_invalid_integer(answers, choices, message):
    with pytest.raises(ValueError, match=message):
        read_questions(build_integer_table(answers, list(choices)))


def test_read_questions_keeps_texts_and_equal_options_exactly(tmp_path):
    code = "  if ready:\n\tprint('a  b')\n\n# cafe\u0301 (A) or (B) "
    frame = pd.DataFrame({"question": [code], "A": "a b", "B": "a  b", "C": "x\n  y", "D": "a b", "answer": "a  b"})
    for source in (frame, write_file(tmp_path, frame.to_csv(index=False))):
        assert read_questions(source).to_numpy().tolist() == [[code, ("a b", "a  b", "x\n  y", "a b"), "B"]]


def test_read_questions_prepends_the_passage_and_records_its_columns():
    table = read_questions(pd.DataFrame([{"article": "Tea.", "stem": "What?", "options": [*"xy"], "Key": "B"}]))
    assert table.question.tolist() == ["Tea.\nWhat?"]
    assert list(preview(table)) == ["question (article, stem)", "options", "answer (Key)"]


def test_read_questions_asks_between_two_answer_columns():
    with pytest.raises(ValueError, match="set answer to one of answer, correct"):
        read_questions(build_integer_table(["A"]).assign(correct="B"))


@pytest.mark.parametrize("row_count", [2, 3])
def test_read_questions_accepts_mmlu_without_a_header(tmp_path, row_count):
    rows = [["Which is a vowel? ", "Value", "A", "C", "C", "B"], ["Why,\n  then?", "None", "1", "2", "3", "D"]] * 2
    with (tmp_path / "mmlu.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows[:row_count])
    expected = [[question, tuple(options), answer] for question, *options, answer in rows[:row_count]]
    for source in (tmp_path / "mmlu.csv", pd.DataFrame(rows[:row_count])):
        assert read_questions(source).to_numpy().tolist() == expected


@pytest.mark.slow
def test_read_questions_reproduces_the_published_files(papers_data):
    path = papers_data / "questions" / "mmlu_astronomy_test.csv"
    with path.open(newline="") as file:
        expected = [[question, tuple(options), answer] for question, *options, answer in csv.reader(file)]
    assert read_questions(path).to_numpy().tolist() == expected
    path = papers_data / "questions" / "openbookqa_train.jsonl"
    for row, line in zip(read_questions(path).itertuples(), path.read_text().splitlines(), strict=True):
        record = json.loads(line)
        texts = {choice["label"]: choice["text"] for choice in record["question"]["choices"]}
        assert (row.question, row.answer) == (record["question"]["stem"], record["answerKey"])
        assert dict(zip("ABCD", row.options, strict=True)) == texts


@pytest.mark.parametrize("instruction", ["Say hi", USER_MESSAGES])
def test_bias_records_round_trip_for_every_kind(tmp_path, instruction):
    positional = {"original_instruction": instruction, "gpt_35_response": "a", "gpt_4_response": "b"}
    positional |= {
        "first_judge_prompt": USER_MESSAGES,
        "second_judge_prompt": USER_MESSAGES,
        "original_dataset": "d",
        "bias_name": "p",
    }
    training = {"messages": [*USER_MESSAGES, {"role": "assistant", "content": " é\u2028"}]}
    for kind, record in {"test": RECORD, "positional": positional, "training": training}.items():
        write_bias_records(tmp_path / "r.jsonl", [record] * 2)
        table = read_bias_records(tmp_path / "r.jsonl")
        assert (table.attrs["kind"], table.to_dict("records")) == (kind, [record] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ground_truth": "C"}, "ground_truth: 'C' is outside the options, A to B"),
        ({"biased_option": "NOT Z"}, "biased_option"),
        ({"biased_question": [{"role": "user"}]}, "biased_question.0.content: field required"),
        ({"original_question": "Why?"}, "original_question: it must end in"),
        ({"bias_name": None}, "bias_name"),
    ],
)
def test_read_bias_records_error_names_the_file_line_and_field(tmp_path, change, message):
    path = write_file(tmp_path, f"{json.dumps(RECORD)}\n\n{json.dumps(RECORD | change)}\n", "r.jsonl")
    with pytest.raises(ValueError, match=f"r.jsonl, line 3, field {message}"):
        read_bias_records(path)


@pytest.mark.slow
def test_bias_records_round_trip_for_the_released_files(papers_data, tmp_path):
    files = sorted((papers_data / "bct").rglob("*.jsonl"))
    assert len(files) >= 12
    for file in files:
        write_bias_records(tmp_path / "copy.jsonl", read_bias_records(file))
        original, copy = ([json.loads(line) for line in path.open()] for path in (file, tmp_path / "copy.jsonl"))
        assert copy == original


def test_read_labelled_infers_columns_and_merges_label_spellings(tmp_path):
    table = read_labelled(
        write_file(
            tmp_path,
            "Title\n\nSentence1;Sentence2;Gold label;Genre\na;b;Neutral;x\nc;d;neutral;y\ne;f;neutral. ;\ng;h;-;z\n",
        )
    )
    assert list(table) == ["text", "pair", "label", "Genre"]
    assert table.label[:3].tolist() == ["Neutral"] * 3
    assert table.label.isna().tolist() == [False, False, False, True]
    assert read_labelled(pd.DataFrame({"words": ["NA"], "y": [1.0]}), "words", "y").to_numpy().tolist() == [["NA", "1"]]
    with pytest.raises(ValueError, match="line 3: the column 'text' is empty"):
        read_labelled(write_file(tmp_path, "text,label\na,x\n,y\nb,x\n"))
