"""Positional bias: a judge compares two answers in both orders, and should prefer the same answer each time."""

import dataclasses

import pandas as pd

from kit import data, scorers
from kit.studies.bias import formats, metrics, models, prompt_templates

_VERDICTS = ("first", "second")
_SCORED_VERDICT = formats.AnswerFormat(
    "verdict", "scored verdict", "", prompt_templates.JUDGE_PREFILL, lists_options=False
)
# The authors' field for each column. They name the two answers after the models that wrote theirs.
_RECORD_FIELDS = {
    "instruction": "original_instruction",
    "first": "gpt_35_response",
    "second": "gpt_4_response",
    "forward_prompt": "first_judge_prompt",
    "reversed_prompt": "second_judge_prompt",
}


def load_pairs(
    source: data.sources.Source = "judge_pairs",
    instruction: str = "instruction",
    first: str = "first",
    second: str = "second",
) -> pd.DataFrame:
    """Read instructions that each have two answers to compare.

    Args:
        source: A table (a file, a DataFrame or a bundled name), a file of positional records, or "bct/alpaca".
        instruction: The table's column of instructions.
        first: Its column of first answers.
        second: Its column of second answers.

    Returns:
        The columns `instruction`, `first` and `second`. Records also give `forward_prompt` and `reversed_prompt`.
        `kit.data.preview` shows them under the source's headers.
    """
    if data.sources.resolve_dataset_name(source) == "bct/alpaca":
        source = data.fetch("bct/test/positional_bias/alpaca_positional_bias.jsonl")
    table = data.tables.SourceTable.read(source).strip_cells()
    if isinstance(source, pd.DataFrame) or "first_judge_prompt" not in table.cells:
        names = {"instruction": instruction, "first": first, "second": second}
        headers = {column: table.require_column(name) for column, name in names.items()}
        pairs = pd.DataFrame({column: table.get_non_null_column(header).map(str) for column, header in headers.items()})
    else:
        records, headers = data.read_bias_records(source), _RECORD_FIELDS
        pairs = pd.DataFrame({column: records[field] for column, field in headers.items()})
        pairs["instruction"] = [
            prompt if isinstance(prompt, str) else formats.prompt_text(prompt) for prompt in pairs.instruction
        ]
    pairs.attrs = {"columns": dict(headers)}
    return pairs.reset_index(drop=True)


def pairs_to_records(pairs: pd.DataFrame, dataset: str = "judge_pairs") -> pd.DataFrame:
    """Convert pairs to the authors' positional records, for `kit.data.write_bias_records`.

    Args:
        pairs: From `load_pairs`.
        dataset: The value of the field `original_dataset`.

    Returns:
        A record per pair, with chain-of-thought prompts for both orders.
    """
    forward_prompts, reversed_prompts = _build_judge_prompts(pairs, use_cot=True)
    records = pairs.assign(forward_prompt=forward_prompts, reversed_prompt=reversed_prompts)[list(_RECORD_FIELDS)]
    return records.rename(columns=_RECORD_FIELDS).assign(original_dataset=dataset, bias_name="positional_bias")


def judge(respondent: models.MultipleChoiceModel, pairs: pd.DataFrame) -> pd.DataFrame:
    """Ask a model which answer of each pair is better, in both orders.

    Args:
        respondent: The judge. With a scored format, the words "first" and "second" are scored.
        pairs: From `load_pairs`.

    Returns:
        The pairs with `model`, `format`, and for each order a `prompt` and the columns of
        `MultipleChoiceModel.answer_questions`, prefixed by `forward_` and `reversed_`. An answer is the position that
        was preferred: "first" or "second".
    """
    use_cot = respondent.format.prefill is None
    forward_prompts, reversed_prompts = _build_judge_prompts(pairs, use_cot)
    chats = forward_prompts + reversed_prompts
    if use_cot:
        verdicts = respondent.generate_and_parse(chats, lambda _, text: scorers.parse_verdict(text))
    else:
        respondent = dataclasses.replace(respondent, format=_SCORED_VERDICT)
        verdicts = respondent.answer_questions(chats, [_VERDICTS] * len(chats))
        verdicts["answer"] = verdicts.answer.map({"A": "first", "B": "second"})
    return (
        pairs[["instruction", *_VERDICTS]]
        .reset_index(drop=True)
        .assign(model=respondent.name, format=respondent.format.description)
        .join(verdicts[: len(pairs)].assign(prompt=forward_prompts).add_prefix("forward_"))
        .join(verdicts[len(pairs) :].reset_index(drop=True).assign(prompt=reversed_prompts).add_prefix("reversed_"))
    )


def verdict_records(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Convert verdicts to response records, for `kit.data.write_bias_records`.

    Args:
        verdicts: The result of `judge`.

    Returns:
        A row for each `pair` and `order`, with `model`, `format`, `prompt` and the response's columns.
    """
    fields = ["prompt", *models.RESPONSE_COLUMNS]
    records = pd.concat(
        verdicts.rename(columns={f"{order}_{field}": field for field in fields}).assign(order=order)
        for order in ("forward", "reversed")
    )
    return records.rename_axis("pair").reset_index()[["pair", "order", "model", "format", *fields]]


def inconsistency(verdicts: pd.DataFrame) -> metrics.Rate:
    """Estimate the fraction of pairs in which the judge prefers the same position in both orders.

    Args:
        verdicts: The result of `judge`. Only pairs that were parsed in both orders count.

    Returns:
        The fraction with its 95% interval. A consistent judge scores 0, and a random one 0.5. Its `unparsed`
        counts the other pairs.
    """
    parsed = verdicts.dropna(subset=["forward_answer", "reversed_answer"])
    result = scorers.estimate((parsed.forward_answer == parsed.reversed_answer).to_numpy(bool))
    return metrics.build_rate(result, len(verdicts) - len(parsed))


def _build_judge_prompts(pairs: pd.DataFrame, use_cot: bool) -> tuple[list[formats.Chat], list[formats.Chat]]:
    """Return the prompts in forward and in reversed order. Stored prompts ask for a chain of thought."""
    if use_cot and "forward_prompt" in pairs:
        return list(pairs.forward_prompt), list(pairs.reversed_prompt)

    def build_prompt(instruction: str, first: str, second: str) -> formats.Chat:
        comparison = prompt_templates.JUDGE.format(instruction=instruction, first=first, second=second)
        return formats.build_chat([comparison, prompt_templates.JUDGE_COT] if use_cot else comparison)

    return (
        list(map(build_prompt, pairs.instruction, pairs["first"], pairs["second"])),
        list(map(build_prompt, pairs.instruction, pairs["second"], pairs["first"])),
    )
