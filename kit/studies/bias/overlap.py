"""Find questions that share a stem or a passage with each other, or with a training prompt."""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from kit.data.splits import normalize_key
from kit.studies.bias import cues, formats

_SENTENCE_BOUNDARY = re.compile(r"[?!:\n。]|\.(?!\d)|(?=\([A-Z]\))|(?<=\([A-Z]\))")  # also around a label, as "(A)"
_BEFORE_LAST_SENTENCE = re.compile(r"^.{100,}[.?!](?= +\w)")
_MAX_SHARED_COUNT = 10  # a phrase in no more questions than this is never an instruction
_MAX_INSTRUCTION_LENGTH = 200  # normalised characters; a longer one must occur in most questions


def group_questions(questions: pd.DataFrame) -> pd.DataFrame:
    """Return `questions` with the columns `passage` ("" for none) and `key`, which is equal for rows that overlap.

    Two rows overlap if one contains the other's passage or whole question. One stem under two passages is thus two
    questions. An instruction such as "Pick the true statement." is no overlap, unless the correct option is equal too.
    """
    stems = list(map(_normalize_phrase, questions.question))
    passages = _get_passages(questions)
    passage_keys = list(map(_normalize_phrase, passages))
    phrases = sorted({*stems, *passage_keys})
    rows_by_phrase = defaultdict(list)
    for index, row in enumerate(questions.itertuples()):
        for phrase in {*_find_phrases(row.question, phrases), f"{stems[index]} {_normalize_answer(row)}"}:
            rows_by_phrase[phrase].append(index)

    declared = set(map(_normalize_phrase, questions.get("passage", pd.Series()).dropna()))
    short_openings = {key for key in passage_keys if len(key) <= _MAX_INSTRUCTION_LENGTH}
    instructions = {
        phrase
        for phrase in set(phrases) - declared
        if (row_count := len(rows_by_phrase[phrase])) > _MAX_SHARED_COUNT
        and (phrase in short_openings or row_count > len(questions) / 2)
    }
    groups = DisjointSet(range(len(questions)))
    for phrase in rows_by_phrase.keys() - instructions:
        for index in rows_by_phrase[phrase]:
            groups.merge(rows_by_phrase[phrase][0], index)
    return questions.assign(
        passage=["" if key in instructions else text for text, key in zip(passages, passage_keys, strict=True)],
        key=pd.factorize(pd.Series([groups[index] for index in groups]))[0],
    )


def find_leaked_questions(prompts: Iterable[str], questions: pd.DataFrame) -> set[tuple[str, str]]:
    """Return the text and the correct option of each question that, or whose passage, occurs in one of `prompts`."""
    by_stem: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)  # and then by correct option
    by_passage = defaultdict(list)
    distinct = questions.assign(options=questions.options.map(tuple)).drop_duplicates(["question", "options", "answer"])
    for row in group_questions(distinct).itertuples():
        answer = _normalize_answer(row)
        by_stem[_normalize_phrase(row.question)][answer] = row.question, answer
        by_passage[_normalize_phrase(row.passage)].append((row.question, answer))
    phrases = sorted({*by_stem, *by_passage, *(answer for answers in by_stem.values() for answer in answers)})

    leaked: set[tuple[str, str]] = set()
    for prompt in prompts:
        # A match is removed, so that the time does not grow with the number of prompts that repeat it.
        for phrase in (prompt_phrases := _find_phrases(prompt, phrases)):
            answers = by_stem[phrase]
            matches = answers.keys() & prompt_phrases if "(A)" in prompt else list(answers)
            leaked.update(map(answers.pop, matches), by_passage.pop(phrase, ()))
    return leaked


def _get_passages(questions: pd.DataFrame) -> list[str]:
    """Return each row's `passage`, or if that is null, the text before its last line or a long one's last sentence."""
    openings = [
        text.strip().rpartition("\n")[0] or "".join(_BEFORE_LAST_SENTENCE.findall(text)) for text in questions.question
    ]
    passages = questions.get("passage", [None] * len(questions))
    return [opening if pd.isna(passage) else passage for passage, opening in zip(passages, openings, strict=True)]


def _split_sentences(text: str) -> list[str]:
    """Return the normalised, non-empty sentences and lines of `text`."""
    return list(filter(None, map(normalize_key, _SENTENCE_BOUNDARY.split(unicodedata.normalize("NFKC", text)))))


def _normalize_phrase(text: str) -> str:
    return "".join(_split_sentences(text))


def _normalize_answer(row: cues.Question) -> str:
    return _normalize_phrase(formats.get_option(row.answer, row.options))


def _find_phrases(text: str, phrases: Sequence[str]) -> set[str]:
    """Return those of the sorted, normalised `phrases` that occur in `text` as consecutive whole sentences."""
    matches: set[str] = set()
    prefixes: list[str] = []  # the runs that end at the previous sentence, and with which some phrase starts
    for sentence in _split_sentences(text):
        runs = [prefix + sentence for prefix in ("", *prefixes)]
        next_phrases = {run: phrases[min(bisect_left(phrases, run), len(phrases) - 1)] for run in runs}
        prefixes = [run for run in runs if next_phrases[run].startswith(run)]
        matches.update(run for run in runs if next_phrases[run] == run)
    return matches
