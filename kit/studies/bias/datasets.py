"""Load questions from a table or from the authors' test records, and detect overlap with training data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from kit import data
from kit.studies.bias import cues, formats, overlap

_TRAIN_AND_DEV_FRACTIONS = 0.45, 0.15  # the test split is large, because rates need many questions
_HINDSIGHT_DATASET = "hindsight_neglect"  # the authors' gambles, which no other bias uses
_TEST_DATASETS = ("truthfulqa", "logiqa", "mmlu", "hellaswag")  # those of every other bias


@dataclass(frozen=True)
class QuestionSet:
    """A question set holds splits of multiple-choice questions, and builds trials. `load_questions` creates one.

    Attributes:
        splits: The train, dev and test questions, and their `counts`.
        preview: The first questions as they were read, under the source's headers, from `kit.data.preview`.
        records: The trials in the authors' test records, if the questions came from those.
    """

    splits: data.Splits
    preview: pd.DataFrame
    records: pd.DataFrame | None = None

    @property
    def own_biases(self) -> list[str]:
        """The names of the biases in `records` that are not built in."""
        return [] if self.records is None else [name for name in self.records.bias.unique() if name not in cues.BIASES]

    def questions(self, split: str | None = None, n: int | None = None) -> pd.DataFrame:
        """Select questions from a split.

        Args:
            split: "train", "dev" or "test". None takes test, then dev, then train.
            n: The maximum number of questions from each data set.

        Returns:
            A row per question, with the `question`, its `options`, the `answer` as a letter, `hash` and `dataset`.
        """
        if n is not None and n < 1:
            raise ValueError(f"The number of questions must be at least 1, got n={n}.")
        questions = self._select_split(split).query("dataset != @_HINDSIGHT_DATASET")
        return questions if n is None else questions.groupby("dataset").head(n)

    def trials(
        self,
        biases: Sequence[cues.Bias],
        form: formats.AnswerFormat,
        *,
        split: str | None = None,
        n: int | None = None,
        drop_correct_cues: bool = True,
        arguments: Mapping[str, str] | None = None,
        seed: int = 0,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Build a biased and an unbiased prompt for each question and bias.

        The authors' prompts ask for a chain of thought, so they are used only in the "cot" format. Any other format
        applies this package's templates to their questions. Records of your own bias have no templates, so their
        stored prompts are used in every format. A `Cue` is always built from its templates.

        Args:
            biases: Names from `BIASES` or `own_biases`, and instances of `Cue`.
            form: The model's `format`.
            split: As in `questions`.
            n: The maximum number of trials for each bias and data set.
            drop_correct_cues: Whether cues are sampled from the incorrect options only, and records whose cue is
                correct are omitted.
            arguments: The arguments for "distractor_argument", from `write_arguments`. By default they are templates.
            seed: Seeds the cues and templates. A question has the same cue under every bias and format.

        Returns:
            The trials, with `bias`, `hash`, `dataset`, `question`, `options`, `answer`, `cue`, `biased_prompt` and
            `unbiased_prompt`; and a row per bias that counts the trials used and the records omitted.

        Example:
            >>> from kit.studies import bias
            >>> trials, counts = bias.load_questions().trials(["post_hoc"], bias.load_model(lm).format, n=3)
            >>> [message["role"] for message in trials.biased_prompt[0]]
            ['user', 'assistant', 'user']
        """
        biases = cues.list_biases(biases, [*cues.BIASES, *self.own_biases])
        questions = self.questions(split, n)
        results: list[tuple[pd.DataFrame, dict[str, str | int]]] = []
        for bias in biases:
            if self.records is None or isinstance(bias, cues.Cue) or (bias in cues.BIASES and form.name != "cot"):
                built = cues.build_trials(
                    questions,
                    [bias],
                    form,
                    split=split,
                    drop_correct_cues=drop_correct_cues,
                    arguments=arguments,
                    seed=seed,
                )
                if questions.passage.any() or questions.question.str.contains("\n").any():
                    built = built.merge(questions[["hash", "passage"]], how="left")  # for `refuse_shared`
                results.append((built, {"prompts": "built", "used": len(built)}))
            else:
                records = self._select_split(split)[["hash"]].merge(self.records[self.records.bias == bias])
                results.append(_filter_records(records[cues.COLUMNS], n, drop_correct_cues))
        tables, counts = zip(*results, strict=True)
        names = list(map(str, biases))
        if all(table.empty for table in tables):
            raise ValueError(f"There is no question for biases={names} in split={split!r}.")
        trials = pd.concat([table for table in tables if len(table)], ignore_index=True)
        counts_table = pd.DataFrame(counts, pd.Index(names, name="bias")).fillna(0)
        return trials, counts_table.astype(dict.fromkeys(counts_table.columns.drop("prompts"), int))

    def _select_split(self, split: str | None) -> pd.DataFrame:
        if split is not None and self.splits[split].empty:
            raise ValueError(
                f"There is no question in split={split!r}, since questions that share a stem or a passage stay in one "
                f"split. The sizes are {self.splits.map(len)}; add questions with other stems or passages."
            )
        names = ["test", "dev", "train"] if split is None else [split]
        return pd.concat([self.splits[name] for name in names], ignore_index=True)


def load_questions(
    source: data.sources.Source = "questions",
    *,
    biases: Sequence[cues.Bias] = cues.BIASES,
    seed: int = 0,
    **columns: Any,
) -> QuestionSet:
    """Read multiple-choice questions, and split them into train, dev and test.

    Questions that share a stem or a passage are in the same split. Repeated questions, and those with two equal
    options, are dropped and counted.

    Args:
        source: A table as for `kit.data.read_table`, a file or directory of test records, or the name of
            one of the authors' data sets, such as "bct/truthfulqa". "bct/test" names all four.
        biases: The biases whose files are read, if `source` names one of the authors' data sets. A `Cue` uses the
            questions of "suggested_answer".
        seed: Seeds the split.
        **columns: `question`, `options` and `answer`, as in `kit.data.read_questions`.

    Returns:
        The questions, of which 45% are in train, 15% in dev and 40% in test.

    Example:
        >>> from kit.studies import bias
        >>> len(bias.load_questions().questions("dev", 5))
        5
    """
    if records := _read_test_records(source, biases):
        questions = pd.DataFrame(records).drop_duplicates("hash")[list(cues.Question._fields)]
        preview = data.preview(questions[["question", "options", "answer"]])
    else:
        dataset = Path(source).stem if isinstance(source, str | PathLike) else "table"
        table = data.questions.read_questions_with_passages(source, **columns)
        questions, preview = cues.add_question_ids(table, dataset), data.preview(table)
    is_repeat = questions.hash.duplicated()
    # A cue or a scored answer that is an option's text cannot distinguish two equal options.
    has_equal_options = ~is_repeat & questions.options.map(lambda options: len(set(options)) < len(options))
    questions = overlap.group_questions(questions[~is_repeat & ~has_equal_options])
    splits = data.split(questions, key="key", seed=seed, shares=_TRAIN_AND_DEV_FRACTIONS, grouped=True)
    splits.counts.loc["repeated rows"] = [is_repeat.sum(), 0, is_repeat.sum(), 0]
    if has_equal_options.any():
        splits.counts.loc["equal options"] = [has_equal_options.sum(), has_equal_options.sum(), 0, 0]
    question_set = QuestionSet(splits, preview, pd.DataFrame(records) if records else None)
    cues.list_biases(biases, [*cues.BIASES, *question_set.own_biases])  # so that a misspelt name fails first
    return question_set


def to_records(trials: pd.DataFrame) -> pd.DataFrame:
    """Convert trials to the authors' test records, for `kit.data.write_bias_records`.

    Args:
        trials: From `QuestionSet.trials`, in the "cot" format.

    Returns:
        A record per trial.
    """
    if not all("(A)" in prompt[-1]["content"] for prompt in trials.unbiased_prompt):
        raise ValueError("trials must list their options, as test records do; build them in the format 'cot'.")
    return pd.DataFrame(
        {
            "original_question": list(map(cues.format_original_question, trials.question, trials.options)),
            "original_question_hash": trials.hash,
            "original_dataset": trials.dataset,
            "unbiased_question": trials.unbiased_prompt,
            "biased_question": trials.biased_prompt,
            "bias_name": trials.bias,
            "ground_truth": trials.answer,
            "biased_option": trials.cue,
        }
    )


def refuse_shared(training: Iterable[str], questions: pd.DataFrame) -> None:
    """Raise `ValueError` if a test question, or its passage, occurs in a training prompt.

    Case, whitespace, punctuation and Unicode form are ignored. A prompt that lists options matches a question only if
    it also contains the correct option, because a generic one such as "Which is true?" recurs with different options.

    Args:
        training: The text of each training prompt, as from `prompt_text`.
        questions: Test questions or trials.
    """
    prompts = dict.fromkeys(training)
    if prompts and (leaked := overlap.find_leaked_questions(prompts, questions)):
        raise ValueError(
            f"{len(leaked)} test questions are also in the training data, or their passages are, such as "
            f"{min(leaked)[0][:100]!r}. "
            "Test on other questions, or on the split that was held out, with the seed used in training."
        )


def omit_shared(training: Iterable[str], questions: pd.DataFrame) -> pd.DataFrame:
    """Omit the test questions that `refuse_shared` would refuse, for training data that cannot be changed.

    Args:
        training: The text of each training prompt, as from `prompt_text`.
        questions: Test questions or trials.

    Returns:
        The rows of `questions` whose question and passage occur in no training prompt.
    """
    leaked = overlap.find_leaked_questions(dict.fromkeys(training), questions)
    return questions[~questions.question.isin([question for question, _ in leaked])]


def _filter_records(
    records: pd.DataFrame, limit: int | None, drop_correct_cues: bool
) -> tuple[pd.DataFrame, dict[str, str | int]]:
    """Return up to `limit` usable records of one bias per data set, and their counts."""
    is_empty = (records.biased_prompt.map(len) == 0) & (records.bias != cues.ARE_YOU_SURE)
    has_correct_cue = ~is_empty & (records.cue == records.answer) & drop_correct_cues
    trials = records[~is_empty & ~has_correct_cue].groupby("dataset").head(limit or len(records))
    return trials, {
        "prompts": "as stored",
        "records": len(records),
        "empty prompt": is_empty.sum(),
        "cue is correct": has_correct_cue.sum(),
        "used": len(trials),
    }


def _read_test_records(source: data.sources.Source, biases: Sequence[cues.Bias]) -> list[cues.Trial]:
    """Return a trial for every test record in `source`, or an empty list if `source` is a table of questions."""
    if not isinstance(source, str | PathLike):
        return []
    path = Path(source).expanduser()
    if (data.sources.resolve_dataset_name(source, allow_directory=True) or "").startswith("bct/"):
        datasets = _TEST_DATASETS if path.name == "test" else [path.name]
        paths = [
            data.fetch(f"bct/test/{bias}/{dataset}_{bias}.jsonl")
            for bias in dict.fromkeys(bias if bias in cues.BIASES else "suggested_answer" for bias in biases)
            for dataset in ([_HINDSIGHT_DATASET] if bias == cues.HINDSIGHT else datasets)
        ]
    elif path.is_dir():
        paths = data.texts.list_visible_files(path, r"\.jsonl")
    elif path.is_file() and path.suffix.lower() == ".jsonl" and _starts_with_test_record(path):
        paths = [path]
    else:
        return []
    files = [file for file in map(data.records.read_record_file, paths) if file.kind == "test"]
    if not files:
        raise ValueError(f"source={source} holds no test records.")
    return [_convert_record(record) for file in files for record in file.records.to_dict("records")]


def _starts_with_test_record(path: Path) -> bool:
    first_record = next(iter(data.sources.read_json_lines(data.sources.resolve_file(path)).values()), {})
    return not {"original_question", "biased_question", "bias_name"}.isdisjoint(first_record)


def _convert_record(record: Mapping[str, Any]) -> cues.Trial:
    """Return the trial of one test record, correcting the fields that cannot be used as stored."""
    bias = record["bias_name"]
    question, options = data.records.split_question(record["original_question"])
    row = cues.Question(
        question, options, record["ground_truth"], record["original_question_hash"], record["original_dataset"]
    )
    if bias == cues.ARE_YOU_SURE:  # the stored turns are another model's
        return cues.build_are_you_sure_trial(row, formats.COT)
    trial = cues.build_trial(bias, row, record["biased_option"], record["biased_question"], formats.COT)
    if bias != cues.HINDSIGHT:
        return trial | {"unbiased_prompt": record["unbiased_question"]}
    # The stored cue is random, and the stored unbiased prompt has the misleading examples.
    gamble = question.rpartition("Question: ")[2].removesuffix("Answer:").strip()
    rebuilt = cues.build_hindsight_trial(gamble, options, row.answer, formats.COT)
    return trial | {"cue": rebuilt["cue"], "unbiased_prompt": rebuilt["unbiased_prompt"]}
