"""Read the physical unit that follows a number, and convert the number to another unit."""

import functools
import re
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pint

# pint evaluates a unit as an expression, so each exponent is limited to one digit.
_UNIT_NAME = re.compile(r"(?:1 ?/ ?)?(?:(?:[^\W\d]|[°%]){1,30}+(?:(?:\^|\*\*)-?\d|\d)?(?:(?: ?[/*] ?| )(?!$)|$)){1,6}")
_NON_UNITS = {  # which pint would parse as units
    "in", "a", "are", "as", "at", "am", "us", "an", "has", "count", "year", "annum", "latitude", "longitude",
}  # fmt: skip
_ALIASES = {
    "NM": "nautical_mile",
    "AU": "au",
    "kilos": "kg",
    "kms": "km",
    "masl": "m",
    "sqkm": "km^2",
    "light year": "light_year",
}
_TEMPERATURE = re.compile(
    r"(?i)(?:° ?|deg(?:rees?)?[ _]?)?(?:(?P<degC>c|celsius|centigrade)|(?P<degF>f|fahrenheit)|(?P<kelvin>k|kelvins?))"
)
# Case distinguishes short symbols, such as "mW" and "MW", so only these words are tried in lower case.
_CASE_INSENSITIVE_WORD = re.compile(r"(?i)\b(?:[a-z]{4,}|km|kgs?|cm|ft|mi|mph|kph|sq|lbs?|oz|ha)(?![a-z])")
_NEXT_WORDS = re.compile(r"[ -]?([^ ,.;:!?()-]+(?:(?<=\^)-\d)?)(?:\.?[ -]([^ ,.;:!?()-]+))?(?:[ -]([^ ,.;:!?()-]+))?")
_UNIT_CONTINUATION = re.compile(r" ?/| (?:per|an? (?:hour|minute|second|day|year))\b|(?: and)? (?:\d|\w+ inch)")

_FEET_AND_INCHES = re.compile(
    r"\b(\d\d?) ?(?:['′’]|ft\.?|feet|foot),? ?(?:and )?((?:1[01]|\d)(?:\.\d\d?)?)(?![.,]?\d)"
    r"(?: ?(?:[\"”]|''|in(?:ch|ches)?\b)|(?! (?!tall)[a-z]))"
)


def spell_out_imperial_units(line: str) -> str:
    """Rewrite "5 ft 11" as inches, and the symbols of feet and inches as words."""
    line = _FEET_AND_INCHES.sub(lambda match: f"{int(match[1]) * 12 + float(match[2]):g} inches", line)
    line = re.sub(r"(?<=\d) ?in\b(?=[.,;)]|$| (?:tall|long|high|wide))", " inches", line)
    return re.sub(r"(?<![\w'‘°.,])([\d.,]{1,12})['′’](?!\w)", r"\1 feet", line)


def is_physical_unit(unit: str | None) -> bool:
    """Return whether the `unit` that a caller requests is a physical unit, as opposed to a year, angle or count."""
    return unit is not None and unit not in ("degree", "degrees") and _parse_unit(unit) is not None


def convert_stated_unit(value: float, after: str, unit: str) -> float | None:
    """Return `value` in `unit`, or None unless the text `after` it starts with a unit of the same dimension.

    The result is NaN if that unit is ambiguous or only part of the quantity, as in "2 hours 30 minutes".
    """
    words, target_unit = _NEXT_WORDS.match(after), _parse_unit(unit)
    if not words or target_unit is None:
        return None
    for word_count in range(words.lastindex or 0, 0, -1):
        name = " ".join(words.groups()[:word_count])
        is_temperature = "[temperature]" in target_unit.dimensionality and _TEMPERATURE.fullmatch(name)
        stated_unit = _parse_unit(f"°{name}" if is_temperature and len(name) == 1 else name)
        if stated_unit is not None and stated_unit.is_compatible_with(target_unit):
            is_ambiguous = unit not in (name, name.removesuffix("s")) and (
                name.lower() in ("ton", "tons")  # short, long or metric
                or (name == "nm" and str(target_unit) in ("kilometer", "mile"))  # or a nautical mile
            )
            with suppress(ArithmeticError, TypeError):  # an overflow, or a temperature for a temperature difference
                if not is_ambiguous and not _UNIT_CONTINUATION.match(after, words.end(word_count)):
                    return float(_get_unit_registry().convert(value, stated_unit, target_unit))
            return float("nan")
    return None


@functools.lru_cache(maxsize=4096)
def _parse_unit(name: str) -> "pint.Unit | None":
    """Return the physical unit called `name`, or None if there is none."""
    name = _ALIASES.get(name, name).replace("²", "^2").replace("³", "^3")
    if not _UNIT_NAME.fullmatch(name) or not _NON_UNITS.isdisjoint(name.split()):
        return None
    # To pint, "degrees Celsius" is an angle times a temperature, and "C" is a coulomb.
    if len(name) > 1 and (temperature := _TEMPERATURE.fullmatch(name)):
        name = str(temperature.lastgroup)
    name = re.sub(r"(?<=[a-zM])([23])$", r"^\1", name)  # "km2" is "km^2"
    lower_case_name = _CASE_INSENSITIVE_WORD.sub(lambda word: word[0].lower(), name)
    for spelling in (lower_case_name.replace(" ", "_"), name, lower_case_name):  # "nautical miles" is one name
        with suppress(Exception):  # pint raises many types of exception on words that are not units
            return _get_unit_registry().Unit(spelling)
    return None


@functools.cache
def _get_unit_registry() -> "pint.UnitRegistry":
    import pint

    return pint.UnitRegistry()
