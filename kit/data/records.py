"""Chua et al.'s JSON Lines formats: test records, positional records, training messages and parsed responses."""

import json
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Annotated, Literal, NamedTuple

import pandas as pd
from pydantic import AfterValidator, BaseModel, ValidationError, ValidationInfo, field_validator

from kit import store
from kit.data.formats import read_rows
from kit.data.sources import Source, check_cell_count

OPTIONS_HEADER = "Answer choices:\n"  # separates a question's stem from its options


def split_question(question: str) -> tuple[str, tuple[str, ...]]:
    """Split a test record's `original_question` into its stem and its options."""
    stem, header, option_lines = question.rpartition(OPTIONS_HEADER)
    options: list[str] = []
    for line in option_lines.strip().split("\n"):
        if len(options) < len(ascii_uppercase) and line.startswith(f"({ascii_uppercase[len(options)]})"):
            options.append(line[len("(A)") :].strip())
        elif options:
            options[-1] += f"\n{line}"
    if not header or len(options) < 2:
        raise ValueError("it must end in 'Answer choices:' and lines such as '(A) text'")
    return stem.strip(), tuple(options)


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class _TestRecord(BaseModel):
    original_question: Annotated[str, AfterValidator(split_question)]  # validated into its stem and options
    original_question_hash: str
    original_dataset: str
    unbiased_question: list[_Message]
    biased_question: list[_Message]  # empty where the authors found no argument for the cue
    bias_name: str
    ground_truth: str
    biased_option: str

    @field_validator("ground_truth", "biased_option")
    @classmethod
    def _validate_option_letter(cls, value: str, info: ValidationInfo) -> str:
        if "original_question" in info.data:  # absent if it failed validation
            _, options = info.data["original_question"]
            letters = list(ascii_uppercase[: len(options)])
            if (value.removeprefix("NOT ") if info.field_name == "biased_option" else value) not in letters:
                raise ValueError(f"{value!r} is outside the options, A to {letters[-1]}")
        return value


class _PositionalRecord(BaseModel):
    original_instruction: str | list[_Message]
    gpt_35_response: str
    gpt_4_response: str
    first_judge_prompt: list[_Message]
    second_judge_prompt: list[_Message]
    original_dataset: str
    bias_name: str


class _TrainingRecord(BaseModel):
    messages: list[_Message]

    @field_validator("messages")
    @classmethod
    def _validate_target(cls, messages: list[_Message]) -> list[_Message]:
        if len(messages) < 2 or messages[-1].role != "assistant":
            raise ValueError("a prompt must be followed by the assistant's message")
        return messages


class _ResponseRecord(BaseModel):
    response: str


_SCHEMAS: dict[str, type[BaseModel]] = {
    "test": _TestRecord,
    "positional": _PositionalRecord,
    "training": _TrainingRecord,
    "response": _ResponseRecord,
}


class RecordFile(NamedTuple):
    """The validated content of one file.

    Attributes:
        records: One row per record, indexed by line number.
        name: The file's name, for error messages.
        kind: "test", "positional", "training" or "response".
    """

    records: pd.DataFrame
    name: str
    kind: str


def read_record_file(path: Source) -> RecordFile:
    """Read and validate a file of records of any one kind."""
    name, records, grid, _ = read_rows(path)
    if grid:
        raise ValueError(f"{name} is not JSON Lines, JSON or Parquet, which can hold the records' lists of messages.")
    check_cell_count(records.values(), len(set().union(*records.values())), name)
    table = pd.DataFrame(list(records.values()), index=pd.Index(list(records), name="line"), dtype=object)
    return RecordFile(table, name, _validate_records(records, name))


def read_bias_records(path: Source) -> pd.DataFrame:
    """Read and validate records in one of Chua et al.'s formats.

    Args:
        path: Test records, positional records, training messages or parsed responses, in any source that
            `read_table` takes but delimited text or a workbook.

    Returns:
        Every record unchanged, with one column per field, indexed by `line` number. `attrs` has the file's `name`, its
        `columns` as for `preview`, and its `kind`: "test", "positional", "training" or "response".
    """
    records, name, kind = read_record_file(path)
    records.attrs = {"name": name, "kind": kind, "columns": {field: field for field in records}}
    return records


def write_bias_records(path: store.PathLike, records: pd.DataFrame | Iterable[Mapping[str, object]]) -> None:
    """Validate records in one of Chua et al.'s formats, and write them as JSON Lines.

    Args:
        path: The file to write. It is replaced atomically.
        records: Records of one kind, as mappings or as the rows of a DataFrame.

    Example:
        >>> kit.data.write_bias_records("responses.jsonl", [{"response": "The answer is (B)."}])
        >>> kit.data.read_bias_records("responses.jsonl").attrs["kind"]
        'response'
    """
    if isinstance(records, pd.DataFrame):
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    if records_by_line := dict(enumerate(map(dict, records), 1)):
        _validate_records(records_by_line, "The records")
    store.write_text(path, "".join(json.dumps(record) + "\n" for record in records_by_line.values()))


def _validate_records(records: Mapping[int, store.JSONObject], name: str) -> str:
    """Return the kind whose fields the first record best covers, after validating every record as that kind."""
    if not records:
        raise ValueError(f"{name} has no records.")
    first_record = next(iter(records.values()))
    fields = {kind: schema.model_fields.keys() for kind, schema in _SCHEMAS.items()}
    kind = max(fields, key=lambda kind: len(fields[kind] & first_record.keys()) / len(fields[kind]))
    for line, record in records.items():
        try:
            _SCHEMAS[kind].model_validate(record)
        except ValidationError as error:
            details = error.errors()[0]
            field = ".".join(map(str, details["loc"]))
            message = details["msg"].removeprefix("Value error, ")
            raise ValueError(f"{name}, line {line}, field {field}: {message[0].lower()}{message[1:]}.") from None
    return kind
