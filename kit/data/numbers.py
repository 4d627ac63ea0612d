"""Parse a cell as a number, a year or a date."""

import datetime
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import filterfalse, islice
from numbers import Real

import pandas as pd

_SAMPLE_SIZE = 1000  # cells from which a column's type is inferred
_MISSING_MARKERS = set("na n/a nan null none unknown ? - – — #n/a #div/0! #value! #ref! #num! #name?".split())
# Minus signs and full-width forms. NFKC would also turn 10² into 102.
_ASCII_FORMS = {ord("−"): "-", ord("–"): "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}
_ERA_PATTERN = re.compile(r"(?i)(?<![a-z])(?:(?P<bc>B\.?\s?C\.?(?:E\.?)?)|A\.?D\.?|C\.?E\.?)(?![a-z])")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[T ]\d\d?:\d\d.*)?"
_DATE_PATTERNS = [  # each captures only the year, so the order of day and month is irrelevant
    re.compile(rf"([-+]?\d{{4}})[-/.]\d\d?[-/.]\d\d?{_TIME}"),
    re.compile(rf"\d\d?[-/.]\d\d?[-/.](\d{{4}}){_TIME}"),
    re.compile(rf"(?:\d\d?(?:st|nd|rd|th|\.)?[ -])?{_MONTH}[ -](?:\d\d?(?:st|nd|rd|th)?,? )?(\d{{3,4}})", re.I),
]


def is_number(cell: object) -> bool:
    """Return whether `cell` is a number or a date, with either decimal separator."""
    return any(pd.notna(parse_cell(cell, decimal)) for decimal in ".,")


def is_mostly_numeric(cells: Iterable[object]) -> bool:
    """Return whether more than half of the first cells that are not missing are numbers or dates."""
    sample = list(islice(filterfalse(_is_missing, cells), _SAMPLE_SIZE))
    return sum(map(is_number, sample)) > len(sample) / 2


def parse_cell(cell: object, decimal: str) -> float | None:
    """Return NaN for a missing value, and None for a cell that cannot be parsed."""
    if _is_missing(cell):
        return math.nan
    if isinstance(cell, datetime.date):
        return cell.year
    if not isinstance(cell, str):
        return _parse_finite(str(cell)) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else None
    text = cell.strip().translate(_ASCII_FORMS)
    if era := _ERA_PATTERN.search(text):
        return _parse_year_with_era(text, is_bc=bool(era["bc"]))
    year = _parse_date_year(text)
    return _parse_number(text, decimal) if year is None else year


def _is_missing(cell: object) -> bool:
    return cell is None or str(cell).strip().lower() in _MISSING_MARKERS


def _parse_year_with_era(text: str, is_bc: bool) -> int | None:
    """Parse a year or date that has BC or AD beside it, and whose year may therefore have fewer than four digits."""
    text = " ".join(_ERA_PATTERN.sub(" ", text, count=1).split())
    padded_date = re.sub(r"(?<=\s)\d{1,3}$", lambda match: match[0].zfill(4), text)
    year = int(text) if re.fullmatch(r"\d{1,6}", text) else _parse_date_year(padded_date)
    if year is None or year < 0:
        return None
    return -year if is_bc else year


def _parse_date_year(text: str) -> int | None:
    return next((int(match[1]) for pattern in _DATE_PATTERNS if (match := pattern.fullmatch(text))), None)


def _parse_number(text: str, decimal: str) -> float | None:
    text = re.sub(r"\s*[$€£¥%°]\s*", "", text)
    text = re.sub(r"^\((.*)\)$", r"-\1", text)  # accounting notation for a negative amount
    point = re.escape(decimal)
    grouping = r"[,\s'’]" if decimal == "." else r"[.\s'’]"
    integer = rf"\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{2,3}})*{grouping}\d{{3}}"
    if not re.fullmatch(rf"[-+]?(?:(?:{integer})(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d{{1,3}})?", text):
        return None
    return _parse_finite(re.sub(grouping, "", text).replace(",", "."))


def _parse_finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None
