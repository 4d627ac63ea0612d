"""Rank foils by the effect of an intervention. By default, an example's fact is the class predicted before it."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import ArrayLike, NDArray

from kit import probes, scorers

type _EffectsByName = dict[str, NDArray[np.float64]]  # the effect on each pair, for each intervention


def foil_matrix(head: probes.Head, before: ArrayLike, after: ArrayLike) -> pd.DataFrame:
    """Average the effect δ of an intervention for each fact and foil.

    Args:
        head: The classifier's final layer.
        before: Representations [n, d] without the intervention.
        after: Representations [n, d] with it.

    Returns:
        Mean δ, with a row per fact and a column per foil. The diagonal, and any class that is never predicted, is NaN.
    """
    logits = head.logits(before)  # [n, classes]
    delta, _ = probes.behaviour(logits, head.logits(after))
    means = pd.DataFrame(delta).groupby(logits.argmax(1)).mean().reindex(range(len(head.labels)))
    return pd.DataFrame(means.to_numpy(), pd.Index(head.labels, name="fact"), pd.Index(head.labels, name="foil"))


def rank_foils(
    head: probes.Head,
    before: ArrayLike,
    after: ArrayLike,
    *,
    fact: str | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Rank each fact's foils by the mean effect δ of an intervention.

    Args:
        head: The classifier's final layer.
        before: Representations [n, d] without the intervention.
        after: Representations [n, d] with it.
        fact: The label to explain in all examples. None groups the examples by the class predicted in `before`.
        groups: Each example's unit, such as its premise, as in `kit.scorers.estimate`. `n` then counts units.
        seed: Seeds the bootstrap.

    Returns:
        A row per `fact` and `foil`, largest `delta` first within each fact. `n` counts the examples, `low` and `high`
        bound the 95% interval of `delta`, and `margin` is the mean decrease in the fact's logit minus the foil's.

    Example:
        >>> head = kit.probes.Head(np.eye(3), np.zeros(3), ["a", "b", "c"])
        >>> ranking = kit.studies.contrastive.rank_foils(head, [[2, 0, 0]], [[2, 0, 1]])
        >>> ranking.query("fact == 'a'")[["foil", "delta", "margin"]].round(2)
          foil  delta  margin
        0    c   0.15     1.0
        1    b   0.00     0.0
    """
    logits = head.logits(before)  # [n, classes]
    facts = logits.argmax(1) if fact is None else np.full(len(logits), head.index(fact))
    delta, margin = probes.behaviour(logits, head.logits(after), facts)
    ranking = _build_ranking(head, facts, {"delta": delta, "margin": margin}, groups, seed)
    return ranking if fact is None else ranking[ranking.n > 0].reset_index(drop=True)


def rank_power(head: probes.Head, h: ArrayLike, *, groups: ArrayLike | None = None, seed: int = 0) -> pd.DataFrame:
    """Rank each fact's foils by the mean of `Head.power`, which is low if one contrast determines the prediction.

    Args:
        head: The classifier's final layer.
        h: Representations [n, d].
        groups: As in `rank_foils`.
        seed: Seeds the bootstrap.

    Returns:
        A row per `fact` and `foil`, largest `divergence` first within each fact. `n` counts the examples, and `low`
        and `high` bound the 95% interval.
    """
    return _build_ranking(head, head.logits(h).argmax(1), {"divergence": head.power(h)}, groups, seed)


def random_power(head: probes.Head, h: ArrayLike, *, seed: int = 0) -> NDArray[np.float64]:
    """Compute the control for `Head.power`, by projecting each representation onto its own random direction.

    Args:
        head: The classifier's final layer.
        h: Representations [n, d].
        seed: Seeds the directions.

    Returns:
        The symmetric KL divergence [n] between the predictions before and after the projection, in nats.
    """
    directions = np.random.default_rng(seed).normal(size=np.shape(h))  # [n, d]
    coefficients = (directions * np.asarray(h)).sum(1) / np.square(directions).sum(1)  # [n]
    return probes.contrast.compute_divergence(head.logits(h), head.logits(coefficients[:, None] * directions))


def pair_effects(matrix: pd.DataFrame) -> pd.Series:
    """Average δ(a, b) and δ(b, a) for each pair of classes, which cancels a constant shift of the logits.

    Args:
        matrix: The result of `foil_matrix`.

    Returns:
        The effects, largest first, indexed by `pair_name`.
    """
    symmetric = (matrix + matrix.T).loc[matrix.index, matrix.index].to_numpy() / 2
    pairs = itertools.combinations(enumerate(matrix.index), 2)
    effects = pd.Series({pair_name(a, b): symmetric[row, column] for (row, a), (column, b) in pairs})
    return effects.rename_axis("pair").sort_values(ascending=False)


def pair_name(a: str, b: str) -> str:
    """Name an unordered pair of classes, as `pair_effects` does.

    Args:
        a: One label.
        b: The other label.

    Returns:
        The labels in sorted order, such as "nurse / surgeon".
    """
    return " / ".join(sorted([a, b]))


class PairEffects:
    """The pair effects of several interventions on the same texts, as δ × 100, with 95% intervals.

    A pair's effect is the mean of δ(a, b) and δ(b, a), as in `pair_effects`, and is NaN unless both classes are
    predicted. All interventions share each resample of the texts, and a largest effect is selected again in each one.

    Args:
        head: The classifier's final layer.
        before: Representations [n, d] without any intervention.
        after: The representations [n, d] under each intervention, by name. A control may have several draws,
            [draws, n, d], and each pair then gets its largest effect in any draw.
        groups: Each text's unit, such as its premise, as in `kit.scorers.estimate`.
        seed: Seeds the bootstrap.

    Attributes:
        pairs: The `pair_name` of each pair of classes.

    Example:
        >>> head, h = kit.probes.Head(np.eye(2), np.zeros(2), ["a", "b"]), np.tile(2 * np.eye(2), (20, 1))
        >>> effects = kit.studies.contrastive.PairEffects(head, h, {"erased": 0 * h, "control": h})
        >>> round(effects.estimate_lead("erased", ["control"]).low)
        38
    """

    def __init__(
        self,
        head: probes.Head,
        before: ArrayLike,
        after: Mapping[str, ArrayLike],
        *,
        groups: ArrayLike | None = None,
        seed: int = 0,
    ) -> None:
        logits = head.logits(before)  # [n, classes]
        self._is_fact = np.eye(len(head.labels))[:, logits.argmax(1)]  # one-hot, [classes, n]
        draws = {name: head.logits(h).reshape(-1, *logits.shape) for name, h in after.items()}  # [draws, n, classes]
        # The fact's own δ is NaN, which a matrix product would spread to the other facts.
        self._deltas = {
            name: np.where(self._is_fact.T, 0, [probes.behaviour(logits, draw)[0] for draw in draws[name]])
            for name in after
        }
        self._pair_indices, self._groups, self._seed = np.triu_indices(len(head.labels), 1), groups, seed
        self.pairs = [pair_name(head.labels[a], head.labels[b]) for a, b in zip(*self._pair_indices, strict=True)]
        self._effects_by_resample: dict[bytes, _EffectsByName] = {}

    def estimate_mean(self, name: str, pairs: Sequence[str]) -> scorers.Estimate:
        """Estimate the mean effect on pairs that were chosen in advance.

        Args:
            name: The intervention.
            pairs: One or more entries of `pairs`.
        """
        indices = [self.pairs.index(pair) for pair in pairs]
        return self._estimate(lambda effects: effects[name][indices].mean())

    def estimate_largest(self, names: Sequence[str], exclude: Sequence[str] = ()) -> scorers.Estimate:
        """Estimate the largest effect on any pair. It is biased upwards if several pairs are close.

        Args:
            names: The interventions.
            exclude: The entries of `pairs` to omit.
        """
        is_included = ~np.isin(self.pairs, exclude)
        return self._estimate(lambda effects: _get_max(np.array([effects[name][is_included] for name in names])))

    def estimate_lead(
        self, name: str, controls: Sequence[str], pairs: Sequence[str] = (), ratio: float = 1
    ) -> scorers.Estimate:
        """Estimate by how much an intervention's largest effect exceeds zero and every effect of its controls.

        Args:
            name: The intervention.
            controls: The names of its controls.
            pairs: The entries of `pairs` that are expected to come first. If there are any, the smallest of their
                effects is used, and it must also exceed the intervention's effect on every other pair.
            ratio: Multiplies the effect that is to be exceeded.
        """
        indices = [self.pairs.index(pair) for pair in pairs]

        def compute_lead(effects: _EffectsByName) -> float:
            effect = effects[name][indices].min() if indices else _get_max(effects[name])
            others = np.delete(effects[name], indices or slice(None))
            return float(effect - ratio * _get_max(np.hstack([0, others, *(effects[control] for control in controls)])))

        return self._estimate(compute_lead)

    def tabulate(self, name: str, count: int) -> pd.DataFrame:
        """Estimate every intervention's effect on the pairs that one intervention affects most.

        Args:
            name: The intervention that ranks the pairs.
            count: The maximum number of pairs.

        Returns:
            A row per `pair` and `intervention`, with the columns `value`, `low`, `high` and `n`.
        """
        ranking = np.argsort(-self._compute_effects(self._is_fact, name), kind="stable")
        return pd.DataFrame(
            {"pair": pair, "intervention": intervention, **self.estimate_mean(intervention, [pair])._asdict()}
            for pair in (self.pairs[index] for index in ranking[:count])
            for intervention in self._deltas
        )

    def _compute_effects(self, counts: NDArray[np.float64], name: str) -> NDArray[np.float64]:
        """Return each pair's largest effect, given how often each text is counted under each fact, [classes, n]."""
        with np.errstate(invalid="ignore"):
            means = counts @ self._deltas[name] / counts.sum(1, keepdims=True)
        return 100 * ((means + means.mT) / 2)[:, *self._pair_indices].max(0)  # means is [draws, facts, foils]

    def _estimate(self, statistic: Callable[[_EffectsByName], float]) -> scorers.Estimate:
        """Bootstrap `statistic`. All estimates draw the same resamples, so each one's effects are computed once."""
        text_count = self._is_fact.shape[1]

        def evaluate_resample(rows: NDArray[np.float64]) -> float:
            if (key := xxhash.xxh3_128_digest(rows.tobytes())) not in self._effects_by_resample:
                counts = self._is_fact * np.bincount(rows.astype(int), minlength=text_count)
                self._effects_by_resample[key] = {name: self._compute_effects(counts, name) for name in self._deltas}
            return statistic(self._effects_by_resample[key])

        return scorers.estimate(
            np.arange(text_count), statistic=evaluate_resample, groups=self._groups, seed=self._seed
        )


def extremes(ranking: pd.DataFrame, value: str, scale: float = 1) -> pd.DataFrame:
    """Summarise a ranking as the paper does, by each fact's first, second and last foil.

    Args:
        ranking: The result of `rank_foils` or `rank_power`.
        value: The column to report, such as "delta".
        scale: Multiplies the values.

    Returns:
        A row per fact, with columns `n`, `first foil`, `first`, `second foil`, `second`, `last foil` and `last`. The
        second foil is omitted if there are fewer than three.
    """
    summaries = {}
    for fact, foils in ranking.groupby("fact", sort=False):
        summaries[fact] = {"n": foils.n.iloc[0]}
        positions = {"first": 0, "second": 1, "last": -1} if len(foils) > 2 else {"first": 0, "last": -1}
        for name, position in positions.items():
            row = foils.iloc[position]
            summaries[fact] |= {f"{name} foil": row.foil if row.n else None, name: scale * row[value]}
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("fact")


def _get_max(values: NDArray[np.float64]) -> float:
    """Return the largest value that is not NaN, or NaN if there is none."""
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))


def _build_ranking(
    head: probes.Head,
    facts: NDArray[np.intp],
    measures: Mapping[str, NDArray[np.float64]],
    groups: ArrayLike | None,
    seed: int,
) -> pd.DataFrame:
    """Average `measures` [n, classes] by fact and foil. The first measure is the sort key, and gets an interval."""
    sort_key, *secondary_names = measures
    rows = []
    for (fact_index, fact), (foil_index, foil) in itertools.permutations(enumerate(head.labels), 2):
        head.direction(fact, foil)  # raises ValueError if the head is untrained
        samples = {name: values[facts == fact_index, foil_index] for name, values in measures.items()}
        sample_groups = None if groups is None else np.asarray(groups, object)[facts == fact_index]
        mean, low, high, n = scorers.estimate(samples[sort_key], groups=sample_groups, seed=seed)
        secondary_means = {name: samples[name].mean() if n else np.nan for name in secondary_names}
        rows.append({"fact": fact, "foil": foil, "n": n, sort_key: mean, "low": low, "high": high, **secondary_means})
    by_value = pd.DataFrame(rows).sort_values(sort_key, ascending=False, kind="stable")
    return by_value.sort_values("fact", key=lambda names: names.map(head.index), kind="stable", ignore_index=True)
