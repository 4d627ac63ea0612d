"""Run a user's regular expression under a timeout, which the standard library's `re` lacks."""

import math
import re
import time
from collections.abc import Iterable, Iterator

import regex

_TIMEOUT_SECONDS = 3.0
_SECONDS_PER_CHARACTER = 5e-5  # added to the timeout, so that a long corpus does not exhaust it
_MAX_REPEAT_PRODUCT = 10**6  # `regex` unrolls counted repeats, nested ones included, and compiling has no timeout


def find_matches(
    pattern: str | re.Pattern[str], texts: Iterable[str], *, ignore_case: bool = False
) -> Iterator[list[regex.Match]]:
    """Search texts for a regular expression, under a timeout.

    Args:
        pattern: The regular expression.
        texts: The texts to search.
        ignore_case: Whether letters match in either case.

    Yields:
        The non-overlapping matches in each of `texts`.

    Raises:
        ValueError: If `pattern` is invalid, or if any consecutive texts take `_TIMEOUT_SECONDS` longer than their
            allowance of `_SECONDS_PER_CHARACTER`.
    """
    compiled, remaining_seconds = _compile_pattern(pattern, ignore_case), _TIMEOUT_SECONDS
    for text in texts:
        timeout, start_time = remaining_seconds + _SECONDS_PER_CHARACTER * len(text), time.thread_time()
        try:
            matches = list(compiled.finditer(text, timeout=timeout))
        except TimeoutError:
            raise ValueError(
                f"pattern={pattern!r} exceeded the timeout of {_TIMEOUT_SECONDS:g} s. Remove nested or overlapping "
                "repeats, such as (a+)+ or (a|aa)+, which make the search backtrack."
            ) from None
        remaining_seconds = min(max(timeout - (time.thread_time() - start_time), 0), _TIMEOUT_SECONDS)
        yield matches


def _compile_pattern(pattern: str | re.Pattern[str], ignore_case: bool) -> regex.Pattern:
    flags = regex.IGNORECASE if ignore_case else 0
    if isinstance(pattern, re.Pattern):  # the two modules number their flags differently
        flags |= sum(getattr(regex, name) for name in "AIMSX" if pattern.flags & getattr(re, name))
        pattern = pattern.pattern
    if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", pattern)) > _MAX_REPEAT_PRODUCT:
        raise ValueError(
            f"The repeat counts of pattern={pattern!r} multiply to over {_MAX_REPEAT_PRODUCT:,}; use + or *."
        )
    try:
        return regex.compile(pattern, flags)
    except (regex.error, ValueError) as error:
        raise ValueError(f"pattern={pattern!r} is not a valid regular expression: {error}.") from None
