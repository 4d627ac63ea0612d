"""Obtain numeric answers by scoring candidate values, for models whose generated text does not parse."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kit.hooks import Edit, LanguageModel
from kit.scorers.units import is_physical_unit
from kit.studies.numeric.properties import YEAR_UNITS, Property

type Candidates = int | Sequence[float]

# Without an ending, the probability of "19" would include that of "190". "." or "," alone could continue a number.
_ENDINGS = (".\n", "\n")


def list_candidates(prop: Property, candidates: Candidates) -> list[float]:
    """List the values that `ask` scores.

    Args:
        prop: The property to ask about.
        candidates: The values, in the property's unit, or a number of quantiles of its train values. Quantiles are
            rounded, to whole numbers if the train values are whole.

    Returns:
        The distinct values, in increasing order.

    Example:
        >>> kit.studies.numeric.list_candidates(kit.studies.numeric.load_property("people"), [1900, 1800, 1900])
        [1800.0, 1900.0]
    """
    values = candidates if isinstance(candidates, Iterable) else compute_quantiles(prop, candidates)
    has_whole_quantiles = values is not candidates and (prop.train["value"] % 1 == 0).all()
    values = sorted({float(round(value) if has_whole_quantiles else value) for value in values})
    if len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(f"candidates must give two or more distinct, finite values, got {values} from {candidates}.")
    return values


def compute_quantiles(prop: Property, count: int) -> list[float]:
    """Return `count` evenly spaced quantiles of the train values, rounded and without duplicates.

    They have three significant digits, or as many more as keep half of them distinct.
    """
    quantiles = np.quantile(prop.train["value"], (np.arange(count) + 0.5) / count)
    roundings = [{float(f"{value:.{digits}g}") for value in quantiles} for digits in range(3, 16)]
    return sorted(next(values for values in roundings if len(values) >= 0.5 * len(roundings[-1])))


def score_candidates(
    lm: LanguageModel, prop: Property, names: list[str], values: list[float], edits: Iterable[Edit]
) -> pd.DataFrame:
    """Return the table that `ask` describes, from the probability that each of `values` is the complete answer.

    Log-probabilities are summed over tokens, not averaged, so a candidate's weight is its probability whatever its
    token count. The engine processes each prompt once for all candidates.
    """
    prompts, _ = prop.fill(names, suffix=True)
    texts = [_format_value(prop, value) for value in values]
    separators = ["" if prompt.endswith(tuple(" \n$€£¥")) else " " for prompt in prompts]
    options = [[separator + text + ending for text in texts for ending in _ENDINGS] for separator in separators]
    scores = lm.score(prompts, options, edits=edits).double()
    probabilities = scores.unflatten(1, (len(values), len(_ENDINGS))).logsumexp(2).softmax(1).numpy()  # [n, values]
    best_texts = [
        separator + texts[index] for separator, index in zip(separators, probabilities.argmax(1), strict=True)
    ]
    return pd.DataFrame({"name": names, "text": best_texts, "answer": probabilities @ values})


def _format_value(prop: Property, value: float) -> str:
    """Return `value` as an answer would state it: "487 BC", "1,200,000" or "8848 metre"."""
    if prop.unit in YEAR_UNITS:
        return f"{abs(value):.15g}{' BC' if value < 0 else ''}"
    number = f"{value:,.15g}" if abs(value) >= 10_000 else f"{value:.15g}"
    return f"{number} {prop.unit}" if is_physical_unit(prop.unit) else number
