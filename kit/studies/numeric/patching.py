"""Add a direction to entities' representations, and collect the model's answers."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from kit.hooks import Add, Edit, LanguageModel, Span
from kit.probes import PLS
from kit.scorers import parse_quantity
from kit.studies.numeric.candidates import Candidates, compute_quantiles, list_candidates, score_candidates
from kit.studies.numeric.probing import locate_pooling, site
from kit.studies.numeric.properties import Property

_SEARCH_STEPS = (2, 1, 0.5)  # of calibration's binary search over log2 of the factor, from -3.5 to 0
_MAX_VIOLATION_RATE = 0.25


@dataclass(frozen=True)
class Direction:
    """A direction is a vector with the range of coefficients that strengths from −1 to 1 map to.

    Attributes:
        vector: [d], or [entities, d] for a different vector per entity.
        low: The coefficient at strength −1, which is negative. The coefficient at strength 0 is 0.
        high: The coefficient at strength 1.
    """

    vector: NDArray[np.float64]
    low: float
    high: float

    def at(self, strength: float) -> NDArray[np.float64]:
        """Scale the vector to a strength.

        Args:
            strength: From −1 to 1. The coefficient is linear on each side of 0.

        Returns:
            The vector to add, in the shape of `vector`.
        """
        return (strength * self.high if strength >= 0 else -strength * self.low) * self.vector

    def scale_range(self, low_factor: float, high_factor: float) -> "Direction":
        """Multiply the coefficient at each end of the range by a factor.

        Args:
            low_factor: The factor for negative strengths.
            high_factor: The factor for positive strengths.

        Returns:
            A direction with the same vector.
        """
        return replace(self, low=self.low * low_factor, high=self.high * high_factor)

    def random(self, entities: int, seed: int | Sequence[int] = 0) -> "Direction":
        """Draw the control: a random vector per entity, with this direction's norm and coefficients.

        Args:
            entities: The number of entities.
            seed: The seed of the draw.

        Returns:
            A direction whose vector is [entities, d].
        """
        noise = np.random.default_rng(seed).normal(size=(entities, self.vector.shape[-1]))
        return replace(self, vector=noise * np.linalg.norm(self.vector) / np.linalg.norm(noise, axis=1, keepdims=True))


@dataclass(frozen=True)
class Locus:
    """A locus is the window of layers and the window of tokens at which a direction is added.

    Attributes:
        layer: The central layer.
        layer_window: The numbers of further layers (below, above).
        token_window: The numbers of further tokens (left, right).
        tokens: The name's tokens that the window surrounds: "last", "first" or "all".
    """

    layer: int
    layer_window: Sequence[int] = (2, 2)
    token_window: Sequence[int] = (2, 1)
    tokens: Literal["last", "first", "all"] = "last"

    def __post_init__(self) -> None:
        for name, window in (("layer_window", self.layer_window), ("token_window", self.token_window)):
            if len(window) != 2 or min(window) < 0:
                raise ValueError(f"{name} must be two non-negative counts [before, after], got {list(window)}.")

    def sites(self, lm: LanguageModel) -> list[str]:
        """List the sites in the layer window.

        Args:
            lm: The model, to whose layers the window is clipped.

        Returns:
            The sites' names, from the lowest layer to the highest.
        """
        below, above = self.layer_window
        return [site(layer) for layer in range(max(self.layer - below, 0), min(self.layer + above, lm.n_layers) + 1)]

    def span(self, chars: tuple[int, int]) -> Span:
        """Select the tokens in the token window.

        Args:
            chars: The name's character range in the prompt, from `Property.fill`.

        Returns:
            The span, which can be passed as `at`.
        """
        return Span(chars=chars, tokens=self.tokens, window=(self.token_window[0], self.token_window[1]))


def directions(probe: PLS, x_train: ArrayLike, trim: Sequence[float] = (0, 0)) -> list[Direction]:
    """Convert a probe's components to directions whose coefficients span the train scores.

    Args:
        probe: A fitted probe.
        x_train: The representations [n, d] that it was fitted on.
        trim: The percentages of the scores to exclude at the (bottom, top).

    Returns:
        One direction per component, with the component's loading as its vector.
    """
    if len(trim) != 2 or not all(0 <= percentage < 50 for percentage in trim):
        raise ValueError(f"trim must be two percentages [bottom, top] in [0, 50), got trim={list(trim)}.")
    lows, highs = np.percentile(probe.transform(x_train), [trim[0], 100 - trim[1]], axis=0)  # [k] each
    if (lows >= 0).any() or (highs <= 0).any():
        raise ValueError(f"With trim={trim}, a component's scores all have the same sign; reduce trim.")
    return [Direction(vector, low, high) for vector, low, high in zip(probe.directions_, lows, highs, strict=True)]


def strengths(steps: int) -> NDArray[np.float64]:
    """Build a grid of strengths from −1 to 1 that includes 0.

    Args:
        steps: The number of strengths, at least 3. Half of them, rounded up, lie in [−1, 0].

    Returns:
        The strengths [steps], in increasing order.

    Example:
        >>> kit.studies.numeric.strengths(5).tolist()
        [-1.0, -0.5, 0.0, 0.5, 1.0]
    """
    if steps < 3:
        raise ValueError(f"steps must be at least 3, got steps={steps}.")
    return np.concatenate([np.linspace(-1, 0, (steps + 1) // 2), np.linspace(0, 1, steps // 2 + 1)[1:]])


def check_prompts(
    lm: LanguageModel,
    prop: Property,
    names: Iterable[str] | None = None,
    poolings: str | Sequence[str] = "last",
    *,
    token_index: int = 0,
    locus: Locus | None = None,
    max_new_tokens: int = 0,
) -> None:
    """Raise `ValueError` if any entity's prompt lacks a token or is too long, without running the model.

    Args:
        lm: The model.
        prop: The property whose prompt the names are inserted into.
        names: The entities' names. By default, those of all three splits.
        poolings: The poolings that will be read.
        token_index: The token that "prefix" and "suffix" select, counted from 0.
        locus: Where directions from these poolings will be added, if anywhere.
        max_new_tokens: The length of the answers, which must fit in the model's context too.
    """
    names = list(pd.concat(prop.values())["label"] if names is None else names)
    prompts, name_ranges = prop.fill(names, suffix=True)
    for pooling in [poolings] if isinstance(poolings, str) else poolings:
        if locus and pooling == "first_last":
            raise ValueError(
                "A direction from pooling='first_last' has twice the model's width; choose another pooling."
            )
        locate_pooling(lm, prop, names, pooling, token_index)
    if locus:
        lm.positions(prompts, [locus.span(name_range) for name_range in name_ranges])
    for name, token_ids in zip(names, lm.encode(prompts), strict=True):
        if lm.context_length and len(token_ids) + max_new_tokens > lm.context_length:
            raise ValueError(
                f"The prompt for {name[:80]!r} has {len(token_ids)} tokens, which with max_new_tokens={max_new_tokens} "
                f"exceeds the model's context length of {lm.context_length}. Shorten the name or the prompt."
            )


def ask(
    lm: LanguageModel,
    prop: Property,
    names: Iterable[str],
    *,
    max_new_tokens: int = 16,
    edits: Iterable[Edit] = (),
    candidates: Candidates | None = None,
) -> pd.DataFrame:
    """Generate the model's greedy answer for each entity and parse the number in it, or score candidate values.

    Args:
        lm: The model.
        prop: The property to ask about.
        names: The entities' names.
        max_new_tokens: The maximum length of an answer. It stops earlier once no further token could change its number.
        edits: The edits to apply.
        candidates: Values to score in place of generating, for a model whose text does not parse. An integer selects
            that many quantiles of the train values.

    Returns:
        One row per entity, with its `name`, the generated `text`, and the `answer` in the property's unit, which is
        NaN if no number was parsed. With `candidates`, `text` is the most probable one, and `answer` is their mean,
        weighted by probability.
    """

    @functools.cache  # many rows have the same text
    def is_complete(text: str) -> bool:
        return "\n" in text.lstrip() or parse_quantity(text, prop.unit, truncated=True) is not None

    names = list(names)
    if candidates is not None:
        return score_candidates(lm, prop, names, list_candidates(prop, candidates), edits)
    results = lm.generate(prop.fill(names, suffix=True)[0], max_new_tokens, edits=edits, stop=is_complete, details=True)
    answers = [parse_quantity(result.text, prop.unit, truncated=result.finish_reason == "length") for result in results]
    return pd.DataFrame(
        {"name": names, "text": [result.text for result in results], "answer": np.array(answers, dtype=float)}
    )


def patch[Label](
    lm: LanguageModel,
    prop: Property,
    names: Iterable[str],
    along: Mapping[Label, Direction],
    levels: Iterable[float],
    locus: Locus,
    *,
    max_new_tokens: int = 16,
    candidates: Candidates | None = None,
) -> pd.DataFrame:
    """Ask about each entity with each direction added at each strength.

    Args:
        lm: The model.
        prop: The property to ask about. It determines the token positions and the parsing, whichever property the
            directions were fitted on.
        names: The entities' names.
        along: The directions, by the label that the result gives them.
        levels: The strengths, such as those from `strengths`.
        locus: The layers and tokens at which a direction is added.
        max_new_tokens: The maximum length of an answer.
        candidates: Values to score in place of generating, as in `ask`.

    Returns:
        One row per `direction`, `strength` and `entity` (an index into `names`), with the columns of `ask`.

    Example:
        >>> from kit.studies import numeric
        >>> prop = numeric.load_property("people")
        >>> along = {"ones": numeric.Direction(np.ones(lm.d_model), low=-1, high=1)}
        >>> answers = numeric.patch(lm, prop, ["Albert Einstein"], along, [0, 1], numeric.Locus(12), max_new_tokens=6)
        >>> answers[["direction", "name", "strength"]]
          direction             name  strength
        0      ones  Albert Einstein       0.0
        1      ones  Albert Einstein       1.0
    """
    if invalid_widths := {direction.vector.shape[-1] for direction in along.values()} - {lm.d_model}:
        raise ValueError(
            f"Each direction in along must have the model's width, {lm.d_model}, got {sorted(invalid_widths)}. "
            "A direction from first_last pooling cannot be patched."
        )
    names = list(names)
    conditions = list(itertools.product(along, map(float, levels)))
    # Strength 0 is the unedited model for every direction, so it is generated for the first direction only.
    equivalents = [(label if strength else next(iter(along)), strength) for label, strength in conditions]
    unique_conditions = list(dict.fromkeys(equivalents))

    vectors = [
        np.broadcast_to(along[label].at(strength), (len(names), lm.d_model)) for label, strength in unique_conditions
    ]
    spans = [locus.span(name_range) for name_range in prop.fill(names)[1]]
    edit = Add(locus.sites(lm), np.concatenate(vectors), at=spans * len(vectors))
    answers = ask(lm, prop, names * len(vectors), max_new_tokens=max_new_tokens, edits=[edit], candidates=candidates)

    starts = [len(names) * unique_conditions.index(condition) for condition in equivalents]
    tables = [
        answers[start : start + len(names)].assign(direction=label, strength=strength, entity=range(len(names)))
        for (label, strength), start in zip(conditions, starts, strict=True)
    ]
    return pd.concat(tables, ignore_index=True)[["direction", "entity", "name", "strength", "text", "answer"]]


def calibrate_direction(
    lm: LanguageModel,
    prop: Property,
    names: Iterable[str],
    direction: Direction,
    locus: Locus,
    limits: Sequence[float],
    *,
    max_new_tokens: int = 16,
    candidates: Candidates | None = None,
) -> Direction:
    """Shrink each end of a direction's range until the edit no longer overshoots.

    `directions` sizes the range for one addition, but `patch` adds the vector at every layer and token of the locus,
    and the additions accumulate. Each end is therefore multiplied by a factor from 1/11 to 1, in steps of √2. A binary
    search finds the largest at which at most a quarter of the answers become unparsed or change by more than `limits`.
    If there is none, the smallest is used.

    Args:
        lm: The model.
        prop: The property to ask about.
        names: The names of dev entities. Those whose unedited answer is unparsed are ignored.
        direction: The direction, with one vector for all entities.
        locus: The layers and tokens at which it is added.
        limits: The lowest and the highest permitted change in an answer, in the property's unit.
        max_new_tokens: The maximum length of an answer.
        candidates: Values to score in place of generating, as in `ask`.

    Returns:
        The direction with its new `low` and `high`.
    """
    if len(limits) != 2 or not limits[0] <= 0 <= limits[1]:
        raise ValueError(f"limits must be two changes with limits[0] <= 0 <= limits[1], got limits={list(limits)}.")
    unedited = ask(lm, prop, names, max_new_tokens=max_new_tokens, candidates=candidates).dropna()
    if unedited.empty:
        return direction
    exponents = np.full(2, -sum(_SEARCH_STEPS))  # for strengths -1 and 1
    for step in _SEARCH_STEPS:
        along = {"trial": direction.scale_range(*2 ** (exponents + step))}
        edited = patch(
            lm, prop, unedited["name"], along, [-1, 1], locus, max_new_tokens=max_new_tokens, candidates=candidates
        )
        changes = edited["answer"].to_numpy().reshape(2, -1) - unedited["answer"].to_numpy()  # [2, entities]
        is_within_limits = (limits[0] <= changes) & (changes <= limits[1])  # False for NaN
        exponents += step * ((~is_within_limits).mean(1) <= _MAX_VIOLATION_RATE)
    return direction.scale_range(*2**exponents)


def sensitivities(
    lm: LanguageModel, prop: Property, names: Iterable[str], locus: Locus, n_values: int = 12
) -> NDArray[np.float64]:
    """Compute the direction that increases each entity's answer fastest when it is added at a locus.

    A greedy answer has no gradient. The model therefore scores quantiles of the train values as options, and the
    objective is the expected rank of its choice.

    Args:
        lm: The model.
        prop: The property to ask about.
        names: The entities' names.
        locus: The layers and tokens at which the direction is added.
        n_values: The number of quantiles, which are rounded to three significant digits or more.

    Returns:
        The gradients [n, d], normalised to unit length.
    """
    values = compute_quantiles(prop, n_values)
    prompts, name_ranges = prop.fill(names, suffix=True)
    gradients = lm.compute_gradients(
        prompts,
        locus.sites(lm),
        objective=lambda scores: (scores.softmax(1) * torch.arange(len(values))).sum(1),  # [rows, options] to [rows]
        at=[locus.span(name_range) for name_range in name_ranges],
        options=[f" {np.format_float_positional(value, trim='-')}" for value in values],
    )
    # One vector is added at every site, so its gradient is their sum, taken in the order of backpropagation.
    total = torch.stack(list(reversed(gradients.values()))).sum(0)  # [n, d]
    return torch.nn.functional.normalize(total.double(), dim=1).numpy()
