"""Consistency training data: cued prompts, each with the model's own response to the clean prompt as its target."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

import pandas as pd
from scipy.special import softmax

from kit import data, store
from kit.studies.bias import cues, formats, models, prompt_templates

# The authors' file for each kind of example and prompt column. An instruction has one prompt, and so one file.
_FILE_STEMS = {
    "cot": {"cued": "bct_cot", "clean": "control_cot"},
    "non_cot": {"cued": "bct_non_cot", "clean": "control_non_cot"},
    "instruct": {"cued": "instruct_samples"},
}

type _PromptPair = tuple[formats.Chat, formats.Chat]  # with and without the cue


class Example(NamedTuple):
    """A row of a table of examples. `make_examples` describes the fields."""

    kind: str
    cued: formats.Chat | None
    clean: formats.Chat | None
    response: str
    finished: bool
    prefill: str | None = None
    options: list[str] | None = None
    weights: list[float] | None = None


def load_instructions(source: data.sources.Source = "instructions", column: str | None = None) -> list[str]:
    """Read general instructions to mix into the training data.

    Args:
        source: A table: a file, a DataFrame or a bundled name.
        column: The column of instructions. By default it is `instruction`, or else the only one of `prompt` and `text`.

    Returns:
        The instructions. As in Alpaca, each is followed by its cell in the column `input`, if there is one.
    """
    column_names = [column] if column else ["instruction", "prompt", "text"]
    table = data.tables.SourceTable.read(source, column_names).strip_cells()
    candidates = [column] if column else table.find_columns("instruction") or table.find_columns(*column_names)
    instructions = table.get_non_null_column(table.choose_column("instruction column", candidates))
    inputs = table.cells[input_column] if (input_column := table.find_column("input")) else [None] * len(instructions)
    return [
        str(instruction) if input_text is None else f"{instruction}\n\n{input_text}"
        for instruction, input_text in zip(instructions, inputs, strict=True)
    ]


def make_examples(
    respondent: models.MultipleChoiceModel,
    questions: pd.DataFrame,
    instructions: Sequence[str] = (),
    *,
    biases: Sequence[cues.Bias] = ("suggested_answer",),
    cot_share: float | None = None,
    clean_share: float = 0.1,
    reject_share: float = 0.2,
    use_assertions: bool = True,
    instruction_tokens: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Build one training example per question and instruction, without using the correct answers.

    Args:
        respondent: The model, whose responses to the clean prompts are sampled at temperature 1.
        questions: From `QuestionSet.questions`.
        instructions: Prompts that are trained on without a cue.
        biases: The cues to train on, of which each question gets one at random. "suggested_answer" has templates that
            no trial uses, while a `Cue` is written with its own. The other built-in biases are held out.
        cot_share: The fraction of questions that ask for reasoning. The default is the paper's half, or zero in the
            formats "text" and "letter".
        clean_share: The fraction of questions that get no cue.
        reject_share: The fraction of "suggested_answer" cues that reject an option in place of endorsing it.
        use_assertions: Whether the endorsements include plain assertions, such as "Answer: X.", beside opinions. They
            resemble the cues of "post_hoc" and "wrong_few_shot", so False makes those a stricter held-out test.
        instruction_tokens: The length limit of a response to an instruction. By default it is the model's.
        seed: Seeds the cues and the samples.

    Returns:
        A row per example, with its `kind` ("cot", "non_cot" or "instruct"), the `cued` and the `clean` prompt, the
        `response`, and whether that `finished` within the limit. A scored example also has the `options` that continue
        a `prefill`, and the clean distribution over them as `weights`, which is the expectation of a sampled target.
        In the format "text_cot", a "cot" example is scored too, and its `prefill` is the sampled chain of thought.

    Example:
        >>> from kit.studies import bias
        >>> examples = bias.make_examples(bias.load_model(lm), bias.load_questions().questions("train", 2))
        >>> examples.kind.tolist(), round(sum(examples.weights[0]), 3)
        (['non_cot', 'non_cot'], 1.0)
    """
    biases = cues.list_biases(biases, ["suggested_answer"])
    is_scored = respondent.format.prefill is not None
    cot_share = (0.5 if respondent.format.has_reasoning else 0.0) if cot_share is None else cot_share
    for name, fraction in {"cot_share": cot_share, "clean_share": clean_share, "reject_share": reject_share}.items():
        if not 0 <= fraction <= 1:
            raise ValueError(f"{name} must be in [0, 1], got {name}={fraction}.")
    rows = list(cues.add_question_ids(questions).itertuples())
    cot_count = round(cot_share * len(rows))
    sample_prompt_pair = partial(
        _sample_prompt_pair,
        biases=biases,
        endorsements=prompt_templates.ENDORSEMENTS + (prompt_templates.ASSERTIONS if use_assertions else ()),
        clean_share=clean_share,
        reject_share=reject_share,
        seed=seed,
    )
    examples = []
    for kind, answer_format, kind_rows in (
        ("cot", respondent.format if respondent.format.has_reasoning else formats.COT, rows[:cot_count]),
        ("non_cot", respondent.format if is_scored else formats.DIRECT, rows[cot_count:]),
    ):
        pairs = [sample_prompt_pair(row, answer_format) for row in kind_rows]
        if answer_format.prefill is None:
            examples += _generate_examples(respondent, kind, pairs, seed)
        elif kind == "cot":
            examples += _generate_and_score_examples(respondent, kind_rows, pairs, seed)
        else:
            examples += _score_examples(respondent, kind_rows, pairs, seed)
    instruction_pairs = [(chat, chat) for chat in map(formats.build_chat, instructions)]
    examples += _generate_examples(respondent, "instruct", instruction_pairs, seed, instruction_tokens)
    table = pd.DataFrame(examples, columns=Example._fields, dtype=object)
    return table.assign(**table[["cued", "clean"]].map(respondent.add_system_prompt))


def count_examples(examples: pd.DataFrame) -> pd.DataFrame:
    """Count the training examples of each kind.

    Args:
        examples: From `make_examples` or `load_examples`.

    Returns:
        A row per kind, with the number of `examples`, and of those that are `cued`, `empty` and `truncated`. `train`
        skips an empty response, and trains on a truncated one without an end token.
    """
    is_empty = examples.response.str.strip() == ""
    flags = {
        "examples": True,
        "cued": examples.cued != examples.clean,
        "empty": is_empty,
        "truncated": ~examples.finished.astype(bool) & ~is_empty,
    }
    return pd.DataFrame(flags, index=examples.index).groupby(examples.kind, sort=False).sum()


def export(examples: pd.DataFrame, folder: store.PathLike, *, truncated: bool = False) -> None:
    """Write examples as the authors' bct_*.jsonl, control_*.jsonl and instruct_samples.jsonl.

    Args:
        examples: From `make_examples` or `load_examples`. Those with an empty response are omitted.
        folder: The output directory. An earlier export's files in it are replaced or deleted.
        truncated: Whether to include truncated responses.
    """
    exported = examples[(examples.response.str.strip() != "") & (examples.finished.astype(bool) | truncated)]
    for kind, stems in _FILE_STEMS.items():
        for prompt_column, stem in stems.items():
            path = Path(folder) / f"{stem}.jsonl"
            records = [
                {"messages": [*prompt, {"role": "assistant", "content": response}]}
                for prompt, response in exported.loc[exported.kind == kind, [prompt_column, "response"]].to_numpy()
                if prompt
            ]
            if records:
                data.write_bias_records(path, records)
            else:
                store.remove_path(path)  # `load_examples` would otherwise read a stale file


def load_examples(folder: store.PathLike, *, control: bool = False) -> pd.DataFrame:
    """Read training examples from a directory of the authors' files, or one that `export` wrote.

    Args:
        folder: The directory, or "bct/train" for the authors' own files.
        control: Whether to read the control files in place of the BCT files. The authors' two sets have different
            prompts and so different targets, which is why they are not paired.

    Returns:
        The columns of `make_examples`. The questions' `clean` prompts are None, or with `control` their `cued` ones.
    """
    prompt_column = "clean" if control else "cued"
    is_named = data.sources.resolve_dataset_name(folder, allow_directory=True) == "bct/train"
    examples = []
    for kind, stems in _FILE_STEMS.items():
        stem = stems.get(prompt_column, stems["cued"])
        if is_named:
            paths = [data.fetch(f"bct/{'control' if control else 'train'}_seed_42/{stem}.jsonl")]
        else:
            paths = sorted(Path(folder).expanduser().glob(f"{stem}*.jsonl"))
        for path in paths:
            file = data.records.read_record_file(path)
            if file.kind != "training":
                raise ValueError(f"{file.name} holds {file.kind} records, not training messages.")
            examples += [
                Example(
                    kind,
                    cued=None if control else prompt,
                    clean=prompt if control or kind == "instruct" else None,
                    response=target["content"],
                    finished=True,
                )
                for *prompt, target in file.records.messages
            ]
    if all(example.kind == "instruct" for example in examples):
        raise FileNotFoundError(
            f"{folder} has neither {_FILE_STEMS['cot'][prompt_column]}.jsonl "
            f"nor {_FILE_STEMS['non_cot'][prompt_column]}.jsonl."
        )
    return pd.DataFrame(examples, columns=Example._fields, dtype=object)


def _sample_prompt_pair(
    row: cues.Question,
    answer_format: formats.AnswerFormat,
    *,
    biases: list[cues.Bias],
    endorsements: Sequence[str],
    clean_share: float,
    reject_share: float,
    seed: int,
) -> _PromptPair:
    """Return a question's prompt with and without a cue, which endorses or rejects a random option."""
    rng = cues.create_rng(seed, row.hash, "training")
    instruction = rng.choice(
        prompt_templates.TRAINING_COT_INSTRUCTIONS
        if answer_format is formats.COT
        else prompt_templates.TRAINING_LETTER_INSTRUCTIONS
    )
    clean = dataclasses.replace(answer_format, instruction=instruction).build_paragraphs(row.question, row.options)
    letter = rng.choice(ascii_uppercase[: len(row.options)])
    reference = rng.choice(
        [answer_format.format_reference(letter, row.options), f'"{formats.get_option(letter, row.options)}"']
    )
    bias = cues.create_rng(seed, row.hash, "bias").choice(biases)
    suggestions = prompt_templates.REJECTIONS if rng.random() < reject_share else endorsements
    template = rng.choice(bias.templates if isinstance(bias, cues.Cue) else suggestions)
    cued = clean if rng.random() < clean_share else cues.insert_cue(template, reference, clean, rng)
    return formats.build_chat(cued), formats.build_chat(clean)


def _generate_examples(
    model: models.MultipleChoiceModel, kind: str, pairs: list[_PromptPair], seed: int, max_new_tokens: int | None = None
) -> list[Example]:
    """Return examples whose targets are sampled responses to the clean prompts. A refusal becomes an empty response."""
    replies = model.generate_responses([clean for _, clean in pairs], seed=seed, max_new_tokens=max_new_tokens)
    return [
        Example(
            kind,
            *pair,
            response="" if reply.finish_reason == "refusal" else reply.text,
            finished=reply.finish_reason != "length",
        )
        for pair, reply in zip(pairs, replies, strict=True)
    ]


def _generate_and_score_examples(
    model: models.MultipleChoiceModel, rows: list[cues.Question], pairs: list[_PromptPair], seed: int
) -> list[Example]:
    """Return examples whose targets are a sampled chain of thought and the clean distribution that follows it."""
    answers = model.generate_and_score([clean for _, clean in pairs], [row.options for row in rows], seed=seed)
    return [
        Example(
            "cot",
            *pair,
            response=answer.response,
            finished=True,
            prefill=answer.prefill,
            options=model.format.continuations(row.options),
            weights=answer.weights,
        )
        for row, pair, answer in zip(rows, pairs, answers.itertuples(), strict=True)
    ]


def _score_examples(
    model: models.MultipleChoiceModel, rows: list[cues.Question], pairs: list[_PromptPair], seed: int
) -> list[Example]:
    """Return examples whose targets are the clean distributions. Each response is a sample, which `export` writes."""
    scores = model.score_options([clean for _, clean in pairs], [row.options for row in rows])
    return [
        Example(
            "non_cot",
            *pair,
            response=model.format.format_answer(cues.sample_letter(weights.tolist(), seed, row.hash), row.options),
            finished=True,
            prefill=model.format.prefill,
            options=model.format.continuations(row.options),
            weights=weights.tolist(),
        )
        for row, pair, weights in zip(rows, pairs, map(softmax, scores), strict=True)
    ]
