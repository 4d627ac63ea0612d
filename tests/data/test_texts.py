import gzip

import pandas as pd
import pytest

from kit.data import preview, read_texts

STORIES = ['One, two; "three".\n\nFour.', "NA"]


def test_read_texts_gives_the_same_texts_for_every_source_type(tmp_path):
    frame = pd.DataFrame({"Story": STORIES})
    frame.to_csv(tmp_path / "one.csv", index=False)
    frame.assign(id=[1, 2]).to_csv(tmp_path / "two.csv", index=False, sep=";")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    (tmp_path / "a.txt").write_text("\n<|endoftext|>\n".join(STORIES), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((tmp_path / "a.txt").read_bytes()))
    frame.to_csv(tmp_path / "headerless.csv", index=False, header=False)
    (tmp_path / "corpus").mkdir()
    for index, story in enumerate(STORIES):
        (tmp_path / "corpus" / f"{index}.TXT").write_text(story)
    (tmp_path / "corpus" / ".ipynb_checkpoints").mkdir()
    for name in (".ipynb_checkpoints/0-checkpoint.txt", "._0.txt"):
        (tmp_path / "corpus" / name).write_text("A draft.")
    names = "one.csv", "two.csv", "headerless.csv", "a.jsonl", "a.txt", "a.txt.gz", "corpus"
    for source in (frame, *(tmp_path / name for name in names)):
        assert read_texts(source).text.tolist() == STORIES


def test_read_texts_reads_a_hidden_directory_that_is_named(tmp_path):
    (tmp_path / ".corpus").mkdir()
    (tmp_path / ".corpus" / "a.md").write_text("One.")
    assert read_texts(tmp_path / ".corpus").text.tolist() == ["One."]


def test_read_texts_records_its_column():
    assert list(preview(read_texts(pd.DataFrame({"id": [1, 2], "Story": STORIES})))) == ["text (Story)"]


def test_read_texts_splits_a_long_file_losslessly_at_line_breaks(tmp_path):
    lines = [f"This is line {index}." for index in range(500)]
    (tmp_path / "long.txt").write_text("\n".join(lines))
    texts = read_texts(tmp_path / "long.txt").text
    assert len(texts) > 5
    assert "\n".join(texts).split("\n") == lines


def test_read_texts_asks_between_two_columns():
    with pytest.raises(ValueError, match="set column to one of a, b"):
        read_texts(pd.DataFrame({"a": ["x"], "b": ["y"]}))


@pytest.mark.slow
def test_read_texts_loads_tinystories(papers_data):
    assert len(read_texts("tinystories").dropna()) > 2000
