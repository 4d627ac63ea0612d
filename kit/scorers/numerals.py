"""Find the numbers in a line of English, written in digits or in words."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

WINDOW = 120  # characters on each side of a number that are parsed, so that time is linear in the line's length

NUMBER_WORDS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9,
    "ten": 10, "eleven": 11, "twelve": 12, "thirteen": 13, "fourteen": 14, "fifteen": 15, "sixteen": 16,
    "seventeen": 17, "eighteen": 18, "nineteen": 19,
    "twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90,
}  # fmt: skip
SCALE_WORDS = {
    "dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15,
}  # fmt: skip
_SCALE_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}  # by first letter, so "mln" and "bn" too
_MAX_NUMBER_LENGTH = 300  # characters; a longer number may not fit in a float

_WORD = "|".join(sorted(NUMBER_WORDS, key=len, reverse=True))
_SCALE = "|".join(SCALE_WORDS)
_NUMBER = re.compile(
    rf"""
    (?<![\w^])(?<![^.]\.)(?<!\d[/:])
    (?P<minus>-(?=[$€£¥]?[\d.])|−\s?|–(?=[$€£¥]?[\d.])|(?:minus|negative)\s)?
    (?P<currency>[$€£¥]\s?)?
    (?:
        (?P<digits>\d{{1,3}}(?:\s\d{{3}})+(?![\d,]\d|\d)(?:\.\d+)?|\d+(?:[.,]\d+)*|\.\d+)
        (?:(?:e|\s?[x×*·⋅]\s?10\^|(?P<power>(?<=\b10)\^))(?P<exponent>[-−+]?\d{{1,2}})(?!\d|\.\d))?
        (?:
            (?P<scales>(?:[\s-]?(?:{_SCALE})s?\b)+)
          | (?P<suffix>\s?(?:[mbt]n|[mb]ln|mio|[kmbt]|[mb]il)\b(?!\.?\s?C\b|\.\s?C))
        )?
      | (?P<words>
            (?:{_WORD}|(?:half\s)?a(?=\s(?:{_SCALE})))\b
            (?:
                (?: [\s-] | \s(?:point|oh|and\sa\shalf)\s
                  | (?<=dred|sand|lion)(?:\sand\s|,\s(?=\S{{1,15}}\s(?:{_SCALE})))
                )(?:{_WORD}|{_SCALE})\b
            )*
        )
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_RANGE_SEPARATOR = re.compile(
    r"°? ?(?:[-–—~±]|\+/-|\.{2,3}|-?to-?|up to|and|through|until) ?(?:(?:ca?\.|about|around) ?)?"
)
_SCALED_UNIT = re.compile(r" (?:(?:k?m2?|mi|sq|ft|kg)\b|mile|square|feet|acre|hectare|kilo|met[er]{2}|ton)")
_REWRITES = {  # applied in order
    r"[\u2010-\u2012]": "-",  # hyphens and the figure dash
    r"[\u00ad\u200b-\u200f\u2060]": "",  # zero-width characters
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"\^\{?\\circ\}?|\\(?:text)?degree": "°",
    r"\\(?:times|cdot)": "×",
    r"\\pm": "±",
    r"\\sqrt": "√",
    r"\\pi\b": "π",
    r"\bper cent\b": "percent",
    r"(?<=\d)\*\*(?=-?\d)": "^",
    r"\$([^$]{1,80})\$(?![\d.])": r"\1",  # inline mathematics, as opposed to two prices
    r"\\[,;: ]|&nbsp;|(?<=\d)~(?=\d{3}(?!\d))": " ",
    r"<sup>| \^ |(?<=\bkm) (?=2\b(?![.,]\d))": "^",
    r"\\(?:[a-zA-Z]+|[!()\[\]])|</?[a-z]{1,6}>|[{}`\\]|\*\*|(?<!\d)[*_]|_(?!\d)|\*(?! ?\d)": "",
    r"\s+|(?<=\bc\.)(?=\d)|(?<=\bca\.)(?=\d)": " ",
    r"(?<=\d)['’_](?=\d{3}(?!\d))": ",",
    r"(?<=[\w.])\[\d{1,3}\]|^(?:\[\d\]|1[.)]) (?=\S)": "",  # a citation or a list marker
}


class Numeral(NamedTuple):
    """A numeral is a number in a line, or the first number of a range.

    Attributes:
        line: The line.
        start: The index of its first character.
        end: The index after its last character, or after the range's.
        text: The number as it is written.
        value: Its value, which is NaN if it is malformed.
        scale: The factor that its scale words contribute, such as 1e6 for "million".
        currency: Its currency symbol, or "".
    """

    line: str
    start: int
    end: int
    text: str
    value: float
    scale: float
    currency: str

    @property
    def before(self) -> str:
        """Up to `WINDOW` characters that precede it."""
        return self.line[max(self.start - WINDOW, 0) : self.start]

    @property
    def after(self) -> str:
        """Up to `WINDOW` characters that follow it."""
        return self.line[self.end : self.end + WINDOW]

    @property
    def resembles_year(self) -> bool:
        """Whether it is written as a year from 1000 to 2099."""
        return re.fullmatch(r"1\d{3}|20\d\d", self.text) is not None


def normalize_notation(line: str) -> str:
    """Rewrite LaTeX, Markdown and Unicode notation as plain digits, separators and exponents."""
    line = re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", re.sub(r"[º˚]", "°", line))
    line = re.sub(r"(?:(?<=\d) ?)?(?:[¼½¾]|(?<=\d )1/2\b)", lambda match: _format_fraction(match[0].strip()), line)
    # NFKC of a whole string takes quadratic time on a run of combining marks.
    line = "".join(unicodedata.normalize("NFKC", character) for character in line).replace("′′", '"')
    for pattern, replacement in _REWRITES.items():
        line = re.sub(pattern, replacement, line)
    return line


def find_numerals(line: str, *, expects_unit: bool) -> list[Numeral]:
    """Find the numbers in a normalised line. If `expects_unit`, a letter such as the K of "300K" is not a scale."""
    numerals: list[Numeral] = []
    for match in _NUMBER.finditer(line):
        if _is_idiom(match):
            continue
        numeral = _parse_numeral(match, expects_unit)
        if numerals and _is_range(numerals[-1], numeral):
            numeral = _merge_range(numerals.pop(), numeral)
        numerals.append(numeral)
    return numerals


def _format_fraction(fraction: str) -> str:
    return {"¼": ".25", "¾": ".75"}.get(fraction, ".5")


def _is_range(first: Numeral, second: Numeral) -> bool:
    """Return whether two numbers are the ends of a range, unlike a date and a value in "2019 - 640"."""
    is_abbreviated_year = len(second.text) == 2 and second.start == first.end + 1  # "1809–65"
    is_same_kind = not first.resembles_year or second.resembles_year or is_abbreviated_year
    return is_same_kind and _RANGE_SEPARATOR.fullmatch(first.line, first.end, second.start) is not None


def _merge_range(first: Numeral, second: Numeral) -> Numeral:
    """Return the first number of a range, with the scale and the suffix that only the second one states."""
    if first.scale == 1 and abs(first.value) < 1000 and (second.scale != 1 or abs(second.value) >= 10**4):
        # The scale of the first number is unknown in "500-1 million" and "20-30,000".
        is_shared = abs(first.value) < abs(second.value) / second.scale <= 20 * abs(first.value)
        first = first._replace(value=first.value * second.scale if is_shared else math.nan, scale=second.scale)
    return first._replace(end=second.end)


def _parse_numeral(match: re.Match[str], expects_unit: bool) -> Numeral:
    end, suffix = match.end(), match["suffix"]
    words = re.findall(r"[a-z]+", (match["words"] or match["scales"] or "").lower())
    scale = math.prod(SCALE_WORDS.get(word.removesuffix("s"), 1) for word in words[-3:])
    if len(match[0]) > _MAX_NUMBER_LENGTH or (match["scales"] and len(words) > 3):
        value = None
    elif match["words"]:
        value = _parse_words(words)
    elif (value := _parse_digits(match["digits"])) is not None:
        # "5M", "5k" and "$5 m" have a scale; "5m", "5 t" and "5 K" have a unit.
        is_letter_scale = suffix in ("k", "K", "M", "B", " M", " B", "T") or len((suffix or "").strip()) > 1
        may_be_unit = expects_unit and not _SCALED_UNIT.match(match.string, end)
        if suffix and (match["currency"] or (is_letter_scale and not may_be_unit)):
            scale = _SCALE_SUFFIXES[suffix.strip().lower()[0]]
        elif suffix:
            end = match.start("suffix")
        value = (value * scale).scaleb(int((match["exponent"] or "0").replace("−", "-")) - bool(match["power"]))
    signed_value = math.nan if value is None else float(value) * (-1 if match["minus"] else 1)
    text = match.string[match.start() : end]
    return Numeral(match.string, match.start(), end, text, signed_value, scale, (match["currency"] or "").strip())


def _is_idiom(match: re.Match[str]) -> bool:
    """Return whether the match is a number word that states no value, as in "no one knows" or "below zero"."""
    before = match.string[max(match.start() - 9, 0) : match.start()]
    after = match.string[match.end() : match.end() + 12]
    if match[0].lower() == "zero":
        return before.endswith(("below ", "above "))
    return match[0].lower() == "one" and bool(
        re.search(r"(?i)\b(no|the|this|that|which|give|have|find|provide|pick|name) $", before)
        or re.match(r" (?!met|kilo|mile|f[oe]|degree|square|percent|BC|or |to |and )[a-z]", after)
    )


def _parse_digits(digits: str) -> Decimal | None:
    digits = digits.replace(" ", "")
    if re.fullmatch(r"\d+|\d*\.\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):
        return Decimal(digits.replace(",", ""))
    return Decimal(digits.replace(".", "")) if re.fullmatch(r"\d{1,3}(\.\d{3}){2,}", digits) else None  # "1.234.567"


def _parse_words(words: list[str]) -> Decimal | None:
    """Return the value of number words, or None if they are not one number, as in "two three"."""
    total = Decimal(0)
    group = Decimal(words[0] == "a")  # the value since the last scale above a hundred
    decimal_place = Decimal(0)  # of the next digit, after "point"
    for word in words:
        value = NUMBER_WORDS.get(word)
        if word in SCALE_WORDS and not group:
            return None
        if word in ("hundred", "dozen"):
            group *= SCALE_WORDS[word]
        elif word in SCALE_WORDS:
            total, group, decimal_place = total + group * SCALE_WORDS[word], Decimal(0), Decimal(0)
        elif word == "half":
            group += Decimal("0.5")
        elif word == "point":
            decimal_place = Decimal("0.1")
        elif word == "oh":  # a year: "nineteen oh five"
            group *= 100
        elif value is None:
            continue
        elif decimal_place and value < 10:
            group, decimal_place = group + value * decimal_place, decimal_place / 10
        elif not decimal_place and (group % 100 == 0 or (group % 100 >= 20 and group % 10 == 0 and value < 10)):
            group += value  # "twenty-one"
        elif not decimal_place and 10 <= group <= 20 and value >= 10 and not total:  # a year: "nineteen eighty"
            group = group * 100 + value
        else:
            return None
    return total + group
