"""Parse the quantity that a model's answer states. An answer without one, or an ambiguous one, gives None, never 0."""

import calendar
import math
import re

from kit.scorers.angles import HEMISPHERES, convert_angle, match_angle
from kit.scorers.numerals import NUMBER_WORDS, SCALE_WORDS, WINDOW, Numeral, find_numerals, normalize_notation
from kit.scorers.thinking import split_thinking
from kit.scorers.units import convert_stated_unit, is_physical_unit, spell_out_imperial_units

_YEAR_UNITS = ("year", "annum")
_CURRENCIES = [  # the names of each
    ("$", "usd", "dollar", "dollars"), ("€", "eur", "euro", "euros"), ("£", "gbp"), ("¥", "jpy", "cny", "yen", "yuan"),
]  # fmt: skip

_MONTH_NAMES = [name.lower() for name in calendar.month_name[1:]]
_MONTH = rf"(?:{'|'.join(_MONTH_NAMES + [name[:3] for name in _MONTH_NAMES])}|sept)\b\.?"
_DAY = r"(?:[0-2]?\d|3[01])(?:st|nd|rd|th)?\b"
_DAY_AND_MONTH = re.compile(
    rf"(?i)\b(?:(?:{_DAY} (?:of )?{_MONTH}(?! be\b)|{_MONTH} {_DAY}(?! (?:BC|AD|CE)|[.,]\d)),? ?"
    r"|\d\d?([./-])\d\d?\1(?=\d{4}))"
)
_BC = r"B\.? ?C\.?(?: ?E\.?)?|before (?:christ|the common era)"
_FUNCTION_WORD = (
    r"(?:an?|the|and|or|but|in|on|at|as|of|to|by|for|from|with|when|while|which|is|was|I|he|she|it|they|if|so|because"
    r"|according|during|above|below|high|tall|long|wide|deep|total|\w+ly)\b"
)
_SENTENCE_END = re.compile(r"(?<!\b[A-Za-z])(?<!approx)[.!?](?: |$)")

# Each of the following patterns is matched against the text that precedes a number.
_ERA_PREFIX = re.compile(rf"(?i)\b(?:(?P<bc>{_BC})|A\.?D\.?) $")
_DATE_PREFIX = re.compile(
    rf"(?i)\b(?:in|as of|since|by|year|until|during|after|before|end of|cutoff is|early|late|mid|Q\d|{_MONTH})"
    r"[ -](?:the )?$"
)
_YEAR_PREFIX = re.compile(r"(?i)^\W*$|\(|\b(?:born|about|around|ca?\.|was|is) $")
_NEGATION_PREFIX = re.compile(r"(?i)(?:\b(?:not|never|rather than|instead of)|n't)(?: (?:in|be|born|about)){0,3} $")
_AGE_PREFIX = re.compile(r"(?i)\b(?:aged?|age of|he was|she was) $")
_IDENTIFIER_PREFIX = re.compile(  # "#3", "COVID-19"
    r"(?i)(?:#|\b(?:no\.|number|rank(?:ed|s)?|page|chapter) |\b(?!mid|about)[a-z]{2,20}-)$"
)
_NAME_PREFIX = re.compile(  # "Apollo 11"
    rf"\b(?!(?i:{_FUNCTION_WORD}|{_MONTH}|about|around|approx|circa|over|under|almost|just|only|some|maybe|perhaps"
    r"|answer|year|born|died|population|area|elevation|height|lat|lon|north|south|east|west))[A-Z][a-zA-Z]{1,20} $"
)
_INDIRECT_CLAUSE = re.compile(  # reported, conditional or subordinate
    r"(?i)(?<!\bI )\b(?:says?|said|claim\w*|thinks?|thought|believe\w*|suggest\w*|cited|quoted|given as|hint|if"
    r"|assum\w+|could|might|who|(?<!\w )of the)\b"
)
_UNCERTAIN_PREFIX = re.compile(
    r"""(?ix)(?:
        \b(?:half|thirds?|quarters?|fifths?|tenths?|twice|point)\s(?:of\s)? | \d\s?[+×*÷]\s? | √ | \bsqrt\(?  # formula
      | \b(?:gr[eo]wn?|r[io]sen?|f[ae]ll(?:en)?|dropped|\w\wcreased|declined|up|down)\s(?:from|by)\s(?:\w+\s)?  # change
      | (?:n't|\bnot)\s(?:think|believe|sure|know)\b[^.,;]{0,60}  # doubt
      | ^[-–]\s | ^— | \bbelow\s(?:sea\slevel|zero)[^.,;]{0,12}  # a possible minus sign
      | (?<!\w)['’]  # an abbreviated year
    )$"""
)

# Each of the following patterns is matched against the text that follows a number.
_ERA = re.compile(rf"(?i)s? ?\(?(?:(?P<bc>{_BC})|A\.? ?D\.?|C\.?E\.?)(?!\w)")
_UNCERTAIN_ERA = re.compile(rf" ?(?:A\.?H|B\.?P|a\. ?C)\b|.{{0,60}}\b(?:{_BC})(?!\w)")
_COMMON_UNIT = re.compile(
    r"(?i)[ -]?(?:%|°|(?:percent|degrees?|(?:kilo|centi)?met(?:er|re)s?|k?m2?|cm|miles?|mi|feet|foot|ft|inches"
    r"|square|sq|acres?|hectares?|kg|kilograms?|tons?|tonnes?|years?|months?|days?|hours?|centur\w+|decades?)\b)"
)
_CURRENCY_NAME = re.compile(r"(?i) (usd|dollars?|eur|euros?|gbp|jpy|yen|cny|yuan|cents?|rupees?)\b")
_PEOPLE = re.compile(r"(?i) (?:people|persons|inhabitants|residents|citizens)\b")
_NOUN = re.compile(rf"[ -]?(?!{_FUNCTION_WORD})[^\W\d]")
_DATED_NOUN = re.compile(r"(?i)(?:'s)?(?: [A-Za-z.]{1,12})?? (?:census|estimate|population|data|figure|survey)")
_ORDINAL_OR_TIME = re.compile(r"(?i)(?:st|nd|rd|th)\b|:\d|-(?:first|second|\w+th)\b")
_BELOW = re.compile(
    r"(?i)(?:[^\d.,;(]|\([^)]*\)){0,40}?\b"
    r"(?:(?P<below_zero>b\.?s\.?l\b|(?:below|beneath|under) (?:mean |the )?(?:sea|zero))|below)"
)
_CONTRAST = re.compile(r"(?i)\b(?:but|however|yet|actual|real|true|correct|in fact|wrong)")
_UNCERTAIN_SUFFIX = re.compile(
    rf"""(?ix)
    \s?(?:[/⁄^+×*÷=]|x\s|times\s|plus\s|minus\s)\s?[-−(]?\d | \^ | e[-+]?\d | \s?[π√]  # formula
    | x+\b | \?\? | _\d  # missing or detached digits
    | (?:\sand\s(?:an?|one))?[\s-](?:half|third|quarter|fourth|fifth|tenth)s?\b  # fraction
    | [^\d.,;]{{0,12}}(?<!\sa\s)\b(?:{"|".join(SCALE_WORDS)})s?\b  # a detached scale
    | \s?(?:[万亿千百萬億]|(?:\w{{1,8}}illi(?:on|ard)s?|[mb]ill|grand|lacs?|(?-i:MM)|k(?=\s[a-z]{{5}}))\b)  # scale
    | (?:\s?[^\s\d,.;]{{1,12}}){{0,2}}?,?\s\(?or\s(?:\w+\s)?(?:\d|{"|".join(NUMBER_WORDS)}) | \?\s\d  # hedge
    | \D{{0,40}}?(?:  # retraction
        [.,;!?—–-]\s?\(?(?:no[,.!]|(?:(?:no\s)?wait|actually|sorry|correction|I\smeant?|or\srather)\b)
      | \b(?:is|was|'s)\s(?:wrong|incorrect|a\smyth)\b | \bbut\s(?:\w+\s){{0,3}}(?:actual|real|in\sfact)
    )"""
)
_INCOMPLETE_SUFFIX = re.compile(  # of a truncated text: more digits, a range or an exponent
    r"[ ,'’]{1,2}\d{0,3}|\.+| (?:to|and|through|until) (?:\d.*|c?a?\.? ?|[-−])| ?[x×*·] ?(?:10?\^?-?)?|e[-+]?"
)

# A truncated word that is a prefix of one of these might yet change the number before it.
_MODIFIERS = (
    *NUMBER_WORDS, *SCALE_WORDS, *_MONTH_NAMES, "b.c.e.", "b. c.", "bce", "before christ", "before the common era",
    "north", "south", "east", "west", "degrees", "to the ", "through", "until", "and a half ", "a half ", "or ",
    "point ", "oh ", "mln", "bln", "bn", "years", "centuries",
)  # fmt: skip


def parse_quantity(text: str, unit: str | None = None, *, truncated: bool = False) -> float | None:
    """Parse the first quantity on the first line of an English answer.

    A range gives its first number. A reasoning model's thinking is ignored.

    Args:
        text: The answer.
        unit: "year" for a calendar year, "latitude", "longitude", "degree", a physical unit to convert to, such as
            "metre" or "km^2", or any other word for a count. Quantities of another kind are skipped. With None, the
            first number is returned unconverted.
        truncated: Whether the text stopped at a token limit. A number that further tokens could change is then
            rejected.

    Returns:
        The value, or None if there is none, or if it is hedged, retracted or ambiguous. BC years, southern latitudes
        and western longitudes are negative.

    Example:
        >>> kit.scorers.parse_quantity("About 7.5 billion people")
        7500000000.0
        >>> kit.scorers.parse_quantity("It is 2 km high.", "metre")
        2000.0
        >>> kit.scorers.parse_quantity("In the year 18", "year", truncated=True) is None
        True
    """
    line, newline, _ = (split_thinking(text)[1] + text[len(text.rstrip()) :]).partition("\n")
    line = _DAY_AND_MONTH.sub("in ", normalize_notation(line))
    is_physical = is_physical_unit(unit)
    numerals = find_numerals(spell_out_imperial_units(line) if is_physical else line, expects_unit=is_physical)
    angle_end = 0
    for index, numeral in enumerate(numerals):
        if numeral.start < angle_end:  # the minutes or seconds of a skipped angle
            continue
        angle_end = numeral.end + match_angle(numeral.after).end()
        later_numerals = numerals[index + 1 : index + WINDOW]
        if truncated and not newline and _may_continue(numeral, unit):
            return None
        if _is_incidental(numeral, later_numerals, unit):
            continue
        is_uncertain = _UNCERTAIN_PREFIX.search(numeral.before) or _UNCERTAIN_SUFFIX.match(numeral.after)
        if is_uncertain or not math.isfinite(numeral.value):
            return None
        if (value := _convert_to_unit(numeral, unit)) is not None:
            is_answer = math.isfinite(value) and not _is_ambiguous(numeral, later_numerals, unit)
            return value + 0.0 if is_answer else None  # the sum turns -0.0 into 0.0
    return None


def _has_unit(after: str, unit: str | None) -> bool:
    """Return whether the text `after` a number states what it measures."""
    if unit and is_physical_unit(unit):
        return convert_stated_unit(1, after, unit) is not None
    is_named = unit != "count" and after.startswith(f" {unit}")
    return is_named or any((_ERA.match(after), match_angle(after)[0], _COMMON_UNIT.match(after), _PEOPLE.match(after)))


def _is_indirect(numeral: Numeral) -> bool:
    return _INDIRECT_CLAUSE.search(_SENTENCE_END.split(numeral.before)[-1]) is not None


def _is_incidental(numeral: Numeral, later_numerals: list[Numeral], unit: str | None) -> bool:
    """Return whether a number is negated, or is an ordinal, part of a name, an age or the date of the answer."""
    before, after = numeral.before, numeral.after
    if _ORDINAL_OR_TIME.match(after) or _NEGATION_PREFIX.search(before):
        return True
    if not numeral.text.isdigit() or _has_unit(after, unit) or _ERA_PREFIX.search(before):
        return False
    if not numeral.resembles_year:
        is_age = unit in _YEAR_UNITS and _AGE_PREFIX.search(before)
        name = numeral.value < 1000 and _NAME_PREFIX.search(before)
        may_be_count = name and name.start() == 0 and unit in (None, "count") and _NOUN.match(after)  # "Has 46 genes"
        return bool(is_age or (name and not may_be_count) or _IDENTIFIER_PREFIX.search(before))
    if unit in _YEAR_UNITS or (unit is None and (not later_numerals or later_numerals[0].resembles_year)):
        return False
    is_date = _DATE_PREFIX.search(before) and (unit or "as of" in before.lower())
    return bool(is_date or _DATED_NOUN.match(after) or (before.endswith("(") and later_numerals))


def _is_ambiguous(numeral: Numeral, later_numerals: list[Numeral], unit: str | None) -> bool:
    """Return whether the answer may be another number than `numeral`, such as a later one in its sentence."""
    before, after = numeral.before, numeral.after
    sentence_end = numeral.end + len(_SENTENCE_END.split(after)[0])
    candidates = [later for later in later_numerals if later.start < sentence_end]
    if _is_indirect(numeral) and (candidates or _CONTRAST.search(after)):
        return True
    if unit in _YEAR_UNITS and not _ERA.match(after) and _UNCERTAIN_ERA.match(after):
        return True
    if unit in _YEAR_UNITS and numeral.value >= 100:
        is_date = _DATE_PREFIX.search(before) or _YEAR_PREFIX.search(before)
        return bool(re.search(r"(?i)\b(?:before|after) $", before) or (candidates and not is_date))
    if unit == "count" and (re.match(r" \w+(?: per |/)", after) or re.fullmatch(r"\d{1,3}\.\d{3}", numeral.text)):
        return True  # a density, or a point that may separate thousands
    if not candidates or _has_unit(after, unit) or (numeral.value > 2100 and re.match(r"[,;] [a-z]{4}", after)):
        return False
    separator = after[: candidates[0].start - numeral.end]
    if separator == " " or unit in HEMISPHERES:
        return separator == " "  # "33 30 S", "2 million 300 thousand"
    if unit is None and not numeral.resembles_year:
        return separator == ", " or _NOUN.match(after) is not None
    return any(not later.resembles_year for later in candidates) or (unit is not None and numeral.value < 2100)


def _convert_to_unit(numeral: Numeral, unit: str | None) -> float | None:
    """Return the value in `unit`, None if it is a quantity of another kind, or NaN if it is ambiguous."""
    value, after = numeral.value, numeral.after
    if era := _ERA.match(after) or _ERA_PREFIX.search(numeral.before):
        return (-abs(value) if era["bc"] else value) if unit in (None, *_YEAR_UNITS) else None
    angle = match_angle(after)
    is_coordinate = angle["hemisphere"] or (angle["minutes"] and angle["degree_sign"])
    if unit in HEMISPHERES or (unit is None and is_coordinate):
        has_other_unit = not angle[0] and (numeral.currency or _COMMON_UNIT.match(after))
        return None if has_other_unit else convert_angle(numeral, unit)
    if below := _BELOW.match(after):
        value = -abs(value) if below["below_zero"] else math.nan
    if unit is None:
        return value
    if currency := numeral.currency or ((name := _CURRENCY_NAME.match(after)) and name[1].lower()):
        is_same = currency == unit.lower() or any({currency, unit.lower()} <= set(names) for names in _CURRENCIES)
        return value if is_same else None
    if is_physical_unit(unit):
        converted = convert_stated_unit(value, after, unit)
        return value if converted is None and not (_NOUN.match(after) or _COMMON_UNIT.match(after)) else converted
    if is_coordinate or _COMMON_UNIT.match(after) or (unit == "count" and after.startswith((" per ", "/"))):
        return None
    is_count = _PEOPLE.match(after) or (not numeral.resembles_year and re.match(rf" (?!{_FUNCTION_WORD})[a-z]", after))
    return None if unit in _YEAR_UNITS and (is_count or numeral.scale > 10**4) else value


def _may_continue(numeral: Numeral, unit: str | None) -> bool:
    """Return whether further tokens could change the number, given that its line is truncated."""
    after = numeral.after
    is_sentence_open = not _SENTENCE_END.search(after)
    # A later number in the sentence may be the answer: "As of 2020, 48", "12 districts hold 64,000".
    is_small = unit and numeral.scale == 1 and numeral.value < (100 if unit in _YEAR_UNITS else 2100)
    is_date = numeral.resembles_year and unit not in _YEAR_UNITS and "as of" in numeral.before.lower()
    if is_sentence_open and (is_date or _is_indirect(numeral) or (is_small and not _has_unit(after, unit))):
        return True
    if is_physical_unit(unit):  # the stated unit may have three words, and "below sea level" may follow it
        after = re.sub(r" ?\([^)]*(?:\)|$)", "", after)
        words = after.split()
        return not re.search(r"[,;]\s|\w{3}\.|\.\s", after) and (len(words) <= 3 or "below".startswith(words[-1]))
    angle = match_angle(after)
    if (_ERA.match(after) and after != " ce") or angle["hemisphere"]:  # " S" may become " South", with the same sign
        return False
    if unit in HEMISPHERES or angle[0]:  # decimals, minutes, a hemisphere or the other coordinate may follow
        return is_sentence_open or (after == "." and "." not in numeral.text) or bool(re.search(r"[ °]\d+\.$", after))
    if not after:  # "2 million" may become "2 million 300 thousand"
        return not re.fullmatch(r".*\.\d+ \w+illion", numeral.text)
    if after in (".", ","):  # a decimal point or a thousands separator, unless it follows a complete year
        return not re.fullmatch(r"\d{4,}" if unit in _YEAR_UNITS or after == "," else r".*(\.\d+|[^\d.])", numeral.text)
    if re.match(r" ?[-–—~±(^/+]| or\b", after):  # a range or an aside, whose last number may have the era or the scale
        return is_sentence_open
    partial_word = re.sub(r"^(?: (?:and|point|oh)\b)? *", "", after).lower()
    return bool(_INCOMPLETE_SUFFIX.fullmatch(after)) or any(word.startswith(partial_word) for word in _MODIFIERS)
