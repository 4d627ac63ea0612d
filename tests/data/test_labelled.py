"""How `read_labelled` chooses its columns and parses its labels."""

import pandas as pd
import pytest

from kit.data import preview, read_labelled


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "texts.csv").write_text(content)
        return read_labelled(tmp_path / "texts.csv", **options)

    return write_and_read


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("category,text,label", {"text": "text", "label": "label"}),
        ("id,Comment,Sentiment", {"text": "Comment", "label": "Sentiment"}),
        ("review_id,review,category", {"text": "review", "label": "category"}),
        ("idx,text,url", {"text": "text"}),
        ("question,sentence,label", {"text": "question", "pair": "sentence", "label": "label"}),
    ],
)
def test_read_labelled_infers_unambiguous_columns(read_csv, header, expected):
    assert read_csv(f"{header}\na,b,c\nd,e,f\n").attrs["columns"] == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("category,text,sentiment", "2 columns that could be the label; set label to one of sentiment, category"),
        ("label,text,gold label", "set label to one of label, gold label"),
        ("category,text,stars", "set label to one of category, stars, or to False"),
        ("id,text,verdict", "set label to one of verdict, or to False"),
        ("id,text,code", "set label to one of code, or to False"),
        ("id,text,class_id", "set label to one of class_id, or to False"),
        ("id,text,title", "set label to one of title, or to False"),
        ("review,content,label", "set text to one of review, content"),
        ("headline,body,label", "set text to one of headline, body"),
    ],
)
def test_read_labelled_asks_for_an_ambiguous_column(read_csv, header, message):
    with pytest.raises(ValueError, match=message):
        read_csv(f"{header}\na,b,c\nd,e,f\n")


def test_read_labelled_does_not_take_a_row_with_a_header_word_for_the_header(read_csv):
    table = read_csv("utterance,act\nWhy?,question\nNo.,answer\nWho?,question\n", text="utterance", label="act")
    assert table.label.tolist() == ["question", "answer", "question"]


def test_read_labelled_accepts_unlabelled_texts(read_csv):
    for table in (
        read_csv("text\nCold, and late.\nFine.\n"),
        read_csv('"Cold, and late."\nFine.\n'),
        read_csv(',text\n0,"Cold, and late."\n1,Fine.\n'),
        read_csv('text,author\n"Cold, and late.",Ada\nFine.,Bo\n', label=False),
    ):
        assert table.text.tolist() == ["Cold, and late.", "Fine."]
        assert table.label.isna().all()
        assert list(table.attrs["columns"]) == ["text"]


def test_read_labelled_keeps_the_first_row_of_a_file_without_a_header(read_csv):
    expected = [["Cold soup", "bad"], ["Warm bread", "good"], ["Cold soup", "bad"], ["Slow", "bad"]]
    assert read_csv("".join(f"{text}\t{label}\n" for text, label in expected)).to_numpy().tolist() == expected
    assert read_csv("0,Cold soup\n1,Warm bread\n").to_numpy().tolist() == [["Cold soup", "0"], ["Warm bread", "1"]]
    assert read_csv("Why?,question\nNo.,answer\nWho?,question\n").text.tolist() == ["Why?", "No.", "Who?"]
    with pytest.raises(ValueError, match="'Cold soup', which could be a header or a text"):
        read_csv("Cold soup\nWarm bread\n")
    with pytest.raises(ValueError, match="If those are data, add a header row"):
        read_csv("Cold soup,bad\nWarm bread,good\n")


@pytest.mark.parametrize(
    ("header", "cells", "options", "expected"),
    [
        ("label", "0 1 1.0 1.50", {}, "0 1 1 1.50"),
        ("label", "0 1 2 -1.0", {}, "0 1 2 null"),
        ("label", "good -1 -", {}, "good null null"),
        ("label", "0 1 NA #N/A", {}, "0 1 null null"),
        ("class", "EU NA #N/A", {}, "EU NA null"),
        ("label", "-1 -1", {}, "null null"),
        ("label", "-1 1", {}, "-1 1"),
        ("label", "-2 -1 0 1 2", {}, "-2 -1 0 1 2"),
        ("sentiment", "-1 0 1", {}, "-1 0 1"),
        ("label", "-1 0 1", {"missing": []}, "-1 0 1"),
        ("label", "-1 0 1", {"missing": -1}, "null 0 1"),
        ("label", "+ - Unsure", {"missing": "unsure"}, "+ - null"),
    ],
)
def test_read_labelled_tells_classes_from_missing_labels(header, cells, options, expected):
    table = read_labelled(pd.DataFrame({"text": "Fine.", header: cells.split()}), **options)
    assert table.label.fillna("null").tolist() == expected.split()


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, -1, 1], "line 2: -1 in 'label' could be a class or"), ([[0], [0, 1]], "line 1: 'label' holds a list")],
)
def test_read_labelled_rejects_ambiguous_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        read_labelled(pd.DataFrame({"text": "Fine.", "label": labels}))


def test_preview_titles_each_role_with_its_header_and_shortens_texts():
    table = read_labelled(pd.DataFrame({"Review": ["word " * 50, "Fine.", "Slow."], "label": "x", "shop": "y"}))
    assert preview(table, 2).to_dict("list") == {"text (Review)": ["word " * 15 + "word…", "Fine."], "label": ["x"] * 2}


def test_read_labelled_rejects_totals_row_but_not_text_called_total():
    table = pd.DataFrame({"text": ["Good.", "Bad.", "Fine.", "Total"], "label": [1, 0, 1, 2]})
    with pytest.raises(ValueError, match="line 4: a total would be read as a class"):
        read_labelled(table)
    assert read_labelled(table.assign(label=[1, 0, 1, 0])).label.tolist() == ["1", "0", "1", "0"]
