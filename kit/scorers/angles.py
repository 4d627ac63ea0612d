"""Read a number as an angle or a geographic coordinate, with its minutes, seconds and hemisphere."""

import math
import re

from kit.scorers.numerals import Numeral

HEMISPHERES = {"latitude": "NS", "longitude": "EW", "degree": "NSEW", "degrees": "NSEW"}  # by unit

_HEMISPHERE = r"(?P<hemisphere>[NSEW]|(?i:north|south|east|west))"
_ANGLE_SUFFIX = re.compile(
    rf"""(?P<degree_sign>\s?(?:°|deg(?:rees?)?\b))?
    (?:,?\s?(?P<minutes>\d+(?:\.\d+)?)\s?(?:['′’]|min(?:utes?)?\b))?
    (?:,?\s?(?P<seconds>\d+(?:\.\d+)?)\s?(?:["”]|''|sec(?:onds?)?\b))?
    (?:(?:\s(?:of\s)?l\w+itude|\sto\sthe)?,?\s?\(?{_HEMISPHERE}(?:ern)?(?!\w))?""",
    re.VERBOSE,
)
_HEMISPHERE_PREFIX = re.compile(rf"(?<![\w°'′\"])(?<![\d°'′\"] ){_HEMISPHERE}(?: l\w+itude)?:? $")
_AXIS_PREFIX = re.compile(r"(?i)\b(?P<axis>lat|lon)(?:itude|g|gitude)?\b[.:= ]{1,4}(?:(?:is|of|about) ){0,2}$")
_AXIS_SUFFIX = re.compile(r"(?i) (?P<axis>lat|lon)\w*\b(?![.:= ]+[-−\d])")
# A number or a word that follows the angle, and may change its value or sign.
_UNREAD_PART = re.compile(r" ?\d|(?i:[^\d.]*\b(?:south|west|below))| ?(?:[sw]|[OSW][^\W\d]{0,5})\b")


def match_angle(after: str) -> re.Match[str]:
    """Match the degree sign, minutes, seconds and hemisphere at the start of `after`. The match may be empty."""
    return next(_ANGLE_SUFFIX.finditer(after))


def convert_angle(numeral: Numeral, unit: str | None) -> float | None:
    """Return signed decimal degrees, None if they are on another axis than `unit`, or NaN if they are ambiguous."""
    angle, prefix = match_angle(numeral.after), _HEMISPHERE_PREFIX.search(numeral.before)
    if prefix and angle["hemisphere"]:  # "S 12 W 77"
        return math.nan
    hemisphere = ((prefix or angle)["hemisphere"] or "")[:1].upper()
    remainder = numeral.after[angle.end() :]
    if hemisphere and unit and hemisphere not in HEMISPHERES[unit]:
        return None
    if not hemisphere and unit in ("latitude", "longitude") and _is_other_axis(numeral.before, remainder, unit):
        return None
    if not hemisphere and numeral.value > 0 and (_UNREAD_PART.match(remainder) or "ern hemi" in numeral.before.lower()):
        return math.nan
    magnitude = abs(numeral.value) + float(angle["minutes"] or 0) / 60 + float(angle["seconds"] or 0) / 3600
    return -magnitude if hemisphere in ("S", "W") else math.copysign(magnitude, numeral.value)


def _is_other_axis(before: str, after: str, unit: str) -> bool:
    """Return whether a label, or the order (latitude, longitude) of a pair, puts an angle on the other axis."""
    if label := _AXIS_SUFFIX.match(after) or _AXIS_PREFIX.search(before):
        return not unit.startswith(label["axis"].lower())
    return unit == "longitude" and bool(re.match(r"[,;/] ?[-−+]?\d", after)) and not re.search(r"[\d°][,;/] ?$", before)
