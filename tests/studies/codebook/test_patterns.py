import itertools
import re

import pandas as pd
import pytest

from kit.studies import codebook
from kit.studies.codebook import patterns, sampling
from tests import tiny

BACKTRACKING_PATTERN, BACKTRACKING_TEXT = r"(x|xx)+$", "x" * 60 + "."


@pytest.mark.parametrize(
    ("pattern", "equivalent"),
    [
        ("(owl)|(hen)", "owl|hen"),
        ("an (owl)|a (hen)", "owl|hen"),
        ("(owl)|hen", "owl|hen"),
        ("hen(s)?", "hen"),
        ("hen(s?)", "hen"),
        ("a (?=(hen))|z*", "hen"),
        (re.compile(r"HEN \w", re.IGNORECASE | re.ASCII), "hen "),
    ],
)
def test_corpus_find_selects_first_captured_group_or_whole_match(pattern, equivalent):
    corpus = codebook.Corpus.from_texts(tiny.load("gpt2"), ["an owl met a hen", "a hen left"])
    assert corpus.find(pattern).tolist() == corpus.find(equivalent).tolist() != []


def test_search_stop_and_scoring_reject_backtracking_pattern(monkeypatch):
    monkeypatch.setattr(patterns, "_TIMEOUT_SECONDS", 0.05)
    lm = tiny.load("gpt2")
    samples = pd.DataFrame(
        [(("baseline", None), "", 1, BACKTRACKING_TEXT, [0, 5])],
        columns=["condition", "prompt", "new_tokens", "completion", "ids"],
    )
    for search in (
        lambda: codebook.Corpus.from_texts(lm, [BACKTRACKING_TEXT]).find(BACKTRACKING_PATTERN),
        lambda: sampling._has_complete_match(BACKTRACKING_PATTERN, BACKTRACKING_TEXT),
        lambda: codebook.score_samples(samples, {"topic": BACKTRACKING_PATTERN}, {"topic": "x"}, lm),
        lambda: codebook.score_samples(samples, {"topic": "x"}, {"topic": BACKTRACKING_PATTERN}, lm),
    ):
        with pytest.raises(ValueError, match=re.escape(f"pattern={BACKTRACKING_PATTERN!r} exceeded the timeout")):
            search()


def test_find_matches_accumulates_time_over_texts(monkeypatch):
    monkeypatch.setattr(patterns, "_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(ValueError, match="exceeded the timeout"):
        list(patterns.find_matches(BACKTRACKING_PATTERN, itertools.repeat("x" * 20 + ".", 5000)))


@pytest.mark.parametrize(("pattern", "message"), [("(owl", "not a valid"), ("(x{9000}){9000}", "repeat counts")])
def test_find_matches_rejects_invalid_or_oversized_pattern(pattern, message):
    with pytest.raises(ValueError, match=message):
        list(patterns.find_matches(pattern, []))
