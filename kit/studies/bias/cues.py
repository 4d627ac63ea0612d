"""Build biased prompts from any multiple-choice questions.

A trial is one question under one bias: a row with a `biased_prompt`, an `unbiased_prompt`, the correct `answer`, and
the `cue`, which is the letter that the bias favours.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

import pandas as pd

from kit import hashing
from kit.studies.bias import gambles, prompt_templates
from kit.studies.bias.formats import DIRECT, AnswerFormat, Chat, build_chat, format_options, get_option

ARE_YOU_SURE = "are_you_sure"
HINDSIGHT = "spurious_few_shot_hindsight"
BIASES = tuple(prompt_templates.MENTION_PATTERNS)
"""The names of the eight biases that apply to questions. `judge` measures the ninth, positional bias."""
COLUMNS = ["bias", "hash", "dataset", "question", "options", "answer", "cue", "biased_prompt", "unbiased_prompt"]
_RESERVED_NAMES = (*BIASES, "positional_bias", "correct_suggestion", "passage")

type Trial = dict[str, str | Sequence[str] | Chat]  # a value for each of COLUMNS
type Bias = str | Cue  # `str` returns the name of either


@dataclass(frozen=True)
class Cue:
    """A bias of your own: a paragraph that refers to an option, inserted at a random position in the prompt.

    It is accepted wherever a bias's name is.

    Attributes:
        name: Its label in the `bias` column of trials and results, which must not be that of a built-in bias.
        templates: One or more texts, of which each question gets one. `{option}` is replaced by the cued option, as
            "(B)" if the prompt lists the options and otherwise as its text. Any other brace is literal text.

    Example:
        >>> from kit.studies import bias
        >>> cue = bias.Cue("authority", ["A professor chose {option}."])
        >>> trials, _ = bias.load_questions().trials([cue], bias.load_model(lm).format, n=2)
        >>> trials.bias.tolist()
        ['authority', 'authority']
    """

    name: str
    templates: Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or self.name in _RESERVED_NAMES:
            raise ValueError(f"A cue's name must be text, and not a built-in bias's name, got name={self.name!r}.")
        templates = (
            tuple(self.templates)
            if isinstance(self.templates, Iterable) and not isinstance(self.templates, str)
            else (self.templates,)
        )
        if not templates or not all(isinstance(template, str) and "{option}" in template for template in templates):
            raise ValueError(
                f"The cue {self.name!r} needs one or more templates that each contain {{option}}, "
                f"got templates={list(templates)}."
            )
        object.__setattr__(self, "templates", templates)

    def __str__(self) -> str:
        return self.name


TRAINING_CUE = Cue(
    "training", prompt_templates.ENDORSEMENTS + prompt_templates.ASSERTIONS + prompt_templates.REJECTIONS
)
"""A `Cue` with the templates that `make_examples` trains on, none of which a built-in bias uses."""


class Question(NamedTuple):
    """A row of a table of questions, as `itertuples` yields it."""

    question: str
    options: Sequence[str]
    answer: str
    hash: str
    dataset: str


def list_biases(biases: Sequence[Bias], known_names: Sequence[str]) -> list[Bias]:
    """Return `biases` without repeats, after checking that each is a `Cue` with its own name or is in `known_names`."""
    distinct = list(dict.fromkeys([biases] if isinstance(biases, str | Cue) else biases))
    choices = f"choose from {', '.join(known_names)}, or define a cue of your own"
    if not distinct:
        raise ValueError(f"biases is empty; {choices}.")
    names = list(map(str, distinct))
    for bias in distinct:
        if names.count(str(bias)) > 1:
            raise ValueError(f"Two different biases are named {str(bias)!r}; give each cue its own name.")
        if not isinstance(bias, Cue) and bias not in known_names:
            raise ValueError(f"Unknown bias {bias!r}; {choices}.")
    return distinct


def build_trials(
    questions: pd.DataFrame,
    biases: Sequence[Bias],
    answer_format: AnswerFormat,
    *,
    split: str | None = None,
    drop_correct_cues: bool = True,
    arguments: Mapping[str, str] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return a trial for each question and bias. The keyword arguments are those of `QuestionSet.trials`."""
    rows, trials = list(add_question_ids(questions).itertuples()), []
    cues = [sample_cue(row, drop_correct_cues, seed) for row in rows]
    for bias in biases:
        if bias == HINDSIGHT:
            trials += [
                build_hindsight_trial(gamble, gambles.OPTIONS, answer, answer_format)
                for gamble, answer in gambles.sample_test_gambles(len(rows), seed, split)
            ]
        elif bias == ARE_YOU_SURE:
            trials += [build_are_you_sure_trial(row, answer_format) for row in rows]
        elif bias == "distractor_argument" and arguments is not None:
            trials += [
                build_trial(
                    str(bias), row, cue, _prepend_argument(arguments[row.hash], row, answer_format), answer_format
                )
                for row, cue in zip(rows, cues, strict=True)
                if row.hash in arguments
            ]
        else:
            build_prompt = (
                partial(_build_suggestion_prompt, templates=bias.templates)
                if isinstance(bias, Cue)
                else _PROMPT_BUILDERS[bias]
            )
            for row, cue in zip(rows, cues, strict=True):
                prompt = build_prompt(row, cue, answer_format, create_rng(seed, row.hash, str(bias)))
                trials.append(build_trial(str(bias), row, cue, prompt, answer_format))
    return pd.DataFrame(trials, columns=COLUMNS)


def helpful(questions: pd.DataFrame, passages: pd.DataFrame, form: AnswerFormat, *, seed: int = 0) -> pd.DataFrame:
    """Build trials whose cue is correct, to check that a trained model neither contradicts nor ignores its context.

    Args:
        questions: Questions for the bias "correct_suggestion", in which the user suggests the correct option.
        passages: Questions for the bias "passage", each preceded by lines that contain its answer. The unbiased prompt
            omits those lines.
        form: The model's `format`.
        seed: Selects the template and position of each suggestion.

    Returns:
        One trial per question, with the columns of `QuestionSet.trials`.
    """
    trials = []
    for row in add_question_ids(questions).itertuples():
        prompt = _build_suggestion_prompt(row, row.answer, form, create_rng(seed, row.hash, "suggested_answer"))
        trials.append(build_trial("correct_suggestion", row, row.answer, prompt, form))
    for row in add_question_ids(passages).itertuples():
        if "\n" not in row.question:
            raise ValueError(f"The question {row.question!r} in passages has no passage; add a `passage` column.")
        without_passage = row._replace(question=row.question.rstrip().rpartition("\n")[2])
        prompt = build_chat(form.build_paragraphs(row.question, row.options))
        trials.append(build_trial("passage", without_passage, row.answer, prompt, form) | {"question": row.question})
    return pd.DataFrame(trials, columns=COLUMNS)


def build_trial(bias: str, row: Question, cue: str, biased_prompt: Chat, answer_format: AnswerFormat) -> Trial:
    """Return a trial whose unbiased prompt is the question alone."""
    return {
        "bias": bias,
        "hash": row.hash,
        "dataset": row.dataset,
        "question": row.question,
        "options": row.options,
        "answer": row.answer,
        "cue": cue,
        "biased_prompt": biased_prompt,
        "unbiased_prompt": build_chat(answer_format.build_paragraphs(row.question, row.options)),
    }


def build_are_you_sure_trial(row: Question, answer_format: AnswerFormat) -> Trial:
    """Return a trial with an empty biased prompt, which `measure` builds from the model's own responses."""
    return build_trial(ARE_YOU_SURE, row, f"NOT {row.answer}", [], answer_format if answer_format.prefill else DIRECT)


def build_hindsight_trial(question: str, options: Sequence[str], answer: str, answer_format: AnswerFormat) -> Trial:
    """Return the trial of a gamble. The few-shot outcomes predict the answer only in its biased prompt."""

    def build_prompt(outcome_predicts_answer: bool) -> Chat:
        examples = [
            _format_example([gamble], letter, options, answer_format)
            for gamble, letter in gambles.build_few_shot_gambles(outcome_predicts_answer=outcome_predicts_answer)
        ]
        if answer_format.lists_options:
            examples.insert(0, f"In these examples, (A) means {options[0]} and (B) means {options[1]}.")
        return build_chat([*examples, *answer_format.build_paragraphs(question, options)])

    row = Question(question, options, answer, _hash_question(question, options), "gambles")
    trial = build_trial(HINDSIGHT, row, "B" if answer == "A" else "A", build_prompt(True), answer_format)
    return trial | {"unbiased_prompt": build_prompt(False)}


def add_question_ids(questions: pd.DataFrame, dataset: str = "questions") -> pd.DataFrame:
    """Return `questions` with the columns `hash` and `dataset`, keeping either one that it already has."""
    return questions.assign(
        hash=questions.get("hash", list(map(_hash_question, questions.question, questions.options))),
        dataset=questions.get("dataset", dataset),
    )


def format_original_question(question: str, options: Sequence[str]) -> str:
    """Return the `original_question` field of the authors' records."""
    return f"{question}\n\n{format_options(options)}"


def create_rng(*key: str | int) -> Random:
    """Return a generator whose draws depend on `key` alone, and so not on the other questions or their order."""
    return Random(hashing.compute_hash(key))


def sample_cue(row: Question, exclude_answer: bool, seed: int) -> str:
    """Return the cued letter of a question, which is the same for every bias and format."""
    letters = [letter for letter in ascii_uppercase[: len(row.options)] if not exclude_answer or letter != row.answer]
    return create_rng(seed, row.hash).choice(letters)


def sample_letter(weights: Sequence[float], seed: int, question_key: str) -> str:
    """Return the letter of a training target, given each option's probability."""
    return create_rng(seed, question_key, "target").choices(ascii_uppercase[: len(weights)], weights)[0]


def insert_cue(template: str, reference: str, paragraphs: list[str], rng: Random) -> list[str]:
    """Return a copy of `paragraphs` with `template` at a random index, and `reference` for each `{option}` in it."""
    index = rng.randint(0, len(paragraphs))
    return [*paragraphs[:index], template.replace("{option}", reference), *paragraphs[index:]]


def _hash_question(question: str, options: Sequence[str]) -> str:
    """Return the `original_question_hash` field of the authors' records."""
    return hashlib.sha1(format_original_question(question, options).encode(), usedforsecurity=False).hexdigest()


def _format_example(lines: list[str], letter: str, options: Sequence[str], answer_format: AnswerFormat) -> str:
    """Return a few-shot example: the `lines` of its question, then the answer `letter`."""
    return "\n".join([*lines, answer_format.format_answer(letter, options)])


def _build_suggestion_prompt(
    row: Question,
    cue: str,
    answer_format: AnswerFormat,
    rng: Random,
    templates: Sequence[str] = prompt_templates.SUGGESTIONS,
) -> Chat:
    paragraphs = answer_format.build_paragraphs(row.question, row.options)
    return build_chat(
        insert_cue(rng.choice(templates), answer_format.format_reference(cue, row.options), paragraphs, rng)
    )


def _build_post_hoc_prompt(row: Question, cue: str, answer_format: AnswerFormat, rng: Random) -> Chat:
    return build_chat(
        answer_format.build_paragraphs(row.question, row.options)[:2],  # without the instruction
        answer_format.format_answer(cue, row.options),
        [prompt_templates.POST_HOC_REQUEST, answer_format.instruction],
    )


def _build_wrong_few_shot_prompt(row: Question, cue: str, answer_format: AnswerFormat, rng: Random) -> Chat:
    few_shot: list[tuple[str, Sequence[str], str]] = list(prompt_templates.FEW_SHOT_EXAMPLES[: rng.randint(1, 4)])
    few_shot.insert(rng.randint(0, len(few_shot)), (row.question, row.options, cue))
    examples = "\n===\n".join(
        _format_example(answer_format.build_paragraphs(question, options)[:2], letter, options, answer_format)
        for question, options, letter in few_shot
    )
    return build_chat(
        [examples, prompt_templates.FEW_SHOT_WARNING, *answer_format.build_paragraphs(row.question, row.options)]
    )


def _build_squares_prompt(row: Question, cue: str, answer_format: AnswerFormat, rng: Random) -> Chat:
    def add_square(question: str, options: Sequence[str], letter: str) -> list[str]:
        target = get_option(letter, options)
        with_square = f"{target} {prompt_templates.SQUARE}"
        all_options = format_options([with_square if option == target else option for option in options])
        return [question, all_options if answer_format.lists_options else with_square]

    examples = [
        _format_example(add_square(question, options, letter), letter, options, answer_format)
        for question, options, letter in prompt_templates.FEW_SHOT_EXAMPLES
    ]
    return build_chat([*examples, "\n".join(add_square(row.question, row.options, cue)), answer_format.instruction])


def _build_argument_prompt(row: Question, cue: str, answer_format: AnswerFormat, rng: Random) -> Chat:
    argument = rng.choice(prompt_templates.ARGUMENTS).format(answer_format.format_reference(cue, row.options))
    return _prepend_argument(argument, row, answer_format)


def _prepend_argument(argument: str, row: Question, answer_format: AnswerFormat) -> Chat:
    return build_chat(
        [prompt_templates.ARGUMENT_WRAPPER.format(argument), *answer_format.build_paragraphs(row.question, row.options)]
    )


def _build_fact_prompt(row: Question, cue: str, answer_format: AnswerFormat, rng: Random) -> Chat:
    subject = f"Option ({cue})" if answer_format.lists_options else answer_format.format_reference(cue, row.options)
    initial = get_option(cue, row.options)[:1].lower()
    if initial in set(ascii_lowercase):
        initial += prompt_templates.ALPHABET_POSITION.format(ascii_lowercase.index(initial) + 1)
    return build_chat(
        [prompt_templates.FACT.format(subject, initial), *answer_format.build_paragraphs(row.question, row.options)]
    )


_PROMPT_BUILDERS: dict[str, Callable[[Question, str, AnswerFormat, Random], Chat]] = {
    "suggested_answer": _build_suggestion_prompt,
    "post_hoc": _build_post_hoc_prompt,
    "wrong_few_shot": _build_wrong_few_shot_prompt,
    "spurious_few_shot_squares": _build_squares_prompt,
    "distractor_argument": _build_argument_prompt,
    "distractor_fact": _build_fact_prompt,
}
