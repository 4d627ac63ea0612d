import time
import timeit
from functools import partial

import pytest

from kit.scorers import parse_choice, parse_quantity, parse_verdict

PARSERS = {
    "choice": partial(parse_choice, n_options=4, options=["tin", "lead"]),
    "verdict": parse_verdict,
    "year": partial(parse_quantity, unit="year"),
    "length": partial(parse_quantity, unit="metre", truncated=True),
}
REPEATED_PATTERNS = [
    " ", "8", "8,", "8-", "8 kg, ", "8th ", "two ", "<", "$", "\\", "\u0301\u0316", "<|channel|>",
    "so the ", "the answer is (B) or ", "the first is better, ",
]  # fmt: skip


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("pattern", REPEATED_PATTERNS)
def test_parser_time_is_linear_in_text_length(parser, pattern):
    def measure_seconds(length):
        text = f"8{pattern * (length // len(pattern))}x"
        return min(timeit.repeat(lambda: PARSERS[parser](text), timer=time.process_time, repeat=2, number=1))

    assert measure_seconds(6000) < 25 * measure_seconds(600) + 0.05
