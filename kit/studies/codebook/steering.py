"""Steer generation towards a topic: choose its codes and their control, and score the samples."""

import dataclasses
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd
import torch

from kit import hooks, scorers
from kit.studies.codebook.codes import Code
from kit.studies.codebook.compilation import resolve_code
from kit.studies.codebook.corpus import Corpus
from kit.studies.codebook.fitting import evaluate
from kit.studies.codebook.index import CodeIndex
from kit.studies.codebook.interventions import replace
from kit.studies.codebook.model import CodebookModel
from kit.studies.codebook.patterns import find_matches

_FIRST_SEARCH_POWER = 6  # the first bisection over list lengths takes this many forward passes


def rank_codes(
    index: CodeIndex,
    pattern: str,
    texts: Sequence[list[int]],
    objective: Callable[[torch.Tensor], torch.Tensor],
    *,
    repeats: int = 4,
) -> pd.DataFrame:
    """Rank a topic's codes by how much they would increase an objective, from one gradient.

    The candidates are `index.topic_codes`. A code's `effect` is the first-order change in the objective when it takes
    the slot of an average code on every token.

    Args:
        index: An index of the model to steer.
        pattern: A regular expression for the topic's words.
        texts: Token ids to take the gradient on. Keep them apart from the texts that you report on.
        objective: Maps the logits [tokens, vocabulary] of all tokens of `texts` to a scalar.
        repeats: The number of times that a code is listed, while its codebook has free slots.

    Returns:
        One row per slot, with the columns of `CodeIndex.codes_for` and a positive `effect`, largest effect first. The
        codes of the first n rows are valid for `replace`, for any n.
    """
    model, candidates = index.model, index.topic_codes(pattern, per_codebook=16)
    gradients = model.compute_gradients(
        texts,
        list(model.codebooks),
        lambda logits: objective(_remove_padding(logits, texts)),
        at=slice(1 if model.skip_first else 0, None),
        shared=True,
    )
    return _rank_by_effect(index, candidates, gradients, repeats)


def choose_codes(
    index: CodeIndex,
    pattern: str,
    texts: Sequence[list[int]],
    *,
    rate: float = 0.06,
    repeats: int = 4,
    max_codes: int | None = None,
) -> pd.DataFrame:
    """Choose the shortest list of topic codes that raises the probability of a topic's words to a target.

    A precise code need not cause its topic, so `rank_codes` orders the candidates by their effect on the
    log-probability of the topic's words on `texts`.

    Args:
        index: An index of the model to steer.
        pattern: A regular expression for the topic's words.
        texts: Token ids to measure the probability on. Keep them apart from the texts that you report on.
        rate: The target probability per token.
        repeats: The number of times that a code may be listed, to take that many slots.
        max_codes: A limit on the length of the list, which applies even if `rate` is not reached. Without one, a `rate`
            that no list reaches gives a warning and the list that comes closest.

    Returns:
        One row per slot, with the columns of `CodeIndex.codes_for` and `effect`, largest effect first. The column
        `rate` holds the probability that the whole list gives.
    """
    token_ids = _find_topic_token_ids(index.corpus, pattern)

    def compute_probability(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, token_ids].logsumexp(-1) - logits.logsumexp(-1)).exp().mean()

    ranked = rank_codes(index, pattern, texts, lambda logits: compute_probability(logits).log(), repeats=repeats)
    ranked = ranked[:max_codes]
    if ranked.empty:
        raise ValueError(f"No code both detects and promotes pattern={pattern!r}; index more text about that topic.")

    @cache
    @torch.no_grad()
    def measure_rate(length: int) -> float:
        steered = index.model.intervene(replace(ranked["code"][:length]))
        return float(compute_probability(_remove_padding(steered.forward(texts), texts)))

    # Too many codes damage the model and lower the probability again, so the search starts with the short lists.
    limits = [*(2**power - 1 for power in range(_FIRST_SEARCH_POWER, len(ranked).bit_length())), len(ranked)]
    for limit in limits:
        if (length := 1 + bisect_left(range(1, limit + 1), rate, key=measure_rate)) <= limit:
            return ranked[:length].assign(rate=measure_rate(length))
    if len(ranked) == max_codes:
        return ranked.assign(rate=measure_rate(len(ranked)))
    length = max(limits, key=measure_rate)
    warnings.warn(
        f"No list of codes for pattern={pattern!r} reaches rate={rate:g}, and the closest gives "
        f"{measure_rate(length):.3g}. Lower rate, raise repeats, or index more text about that topic.",
        stacklevel=2,
    )
    return ranked[:length].assign(rate=measure_rate(length))


def random_codes(
    model: CodebookModel, codes: Sequence[Code], index: CodeIndex | None = None, seed: int | Sequence[int] = 0
) -> list[Code]:
    """Draw a control for a list of codes, with a random substitute from the same codebook for each distinct code.

    Args:
        model: The model that has the codes.
        codes: The list. Wherever it repeats a code, the control repeats the substitute.
        index: If given, substitutes are drawn only from the codes that fire in its corpus.
        seed: Seeds the draws.

    Returns:
        One substitute for each entry of `codes`.
    """
    rng = np.random.default_rng(seed)
    substitutes = {}
    for code in dict.fromkeys(codes):
        site, resolved = resolve_code(model.codebooks, code)
        candidates = (
            model.codebooks[site].n_codes if index is None else np.flatnonzero(index.counts[site][resolved.head])
        )
        substitutes[code] = dataclasses.replace(code, code=int(rng.choice(candidates)), notes={})
    return [substitutes[code] for code in codes]


def score_samples(
    samples: pd.DataFrame, patterns: Mapping[str, str], substrings: Mapping[str, str], judge: hooks.LanguageModel
) -> pd.DataFrame:
    """Score each completion for its topic, its repetition and its fluency.

    Args:
        samples: The result of `sample`, with conditions labelled (kind, topic). A kind alone, or with the topic None,
            serves every topic. One kind must be "baseline".
        patterns: By topic, a regular expression for its whole words.
        substrings: By topic, the tutorial's case-insensitive expression, which also finds "king" in "looking".
        judge: The model whose loss measures fluency.

    Returns:
        One row per `topic` and completion, with its `kind`, `prompt`, `completion` and `new_tokens`, and these scores:

        - `loss`: the loss of `judge`, in nats per new token.
        - `repetition`: the fraction of word trigrams that repeat.
        - `repetitive`: whether `repetition` exceeds the baseline's 95th percentile.
        - `mentions` and `count`: whether and how often the topic's pattern matches.
        - `substring`: whether the topic's substring matches.
        - `hit`: whether it mentions the topic and is not repetitive.
    """
    labels = [label if isinstance(label, tuple) else (label, None) for label in samples["condition"]]
    kinds, topics = zip(*labels, strict=True)
    if "baseline" not in kinds:
        raise ValueError('samples needs a condition of the kind "baseline", which sets the threshold for repetition.')
    totals = evaluate(judge, samples["ids"], given=list(samples["ids"].map(len) - samples["new_tokens"]))
    table = samples[["prompt", "completion", "new_tokens"]].assign(
        kind=kinds,
        loss=(totals["loss"] / totals["tokens"]).to_numpy(),
        repetition=samples["completion"].map(scorers.repetition),
    )
    table["repetitive"] = table["repetition"] > table["repetition"][table["kind"] == "baseline"].quantile(0.95)
    topic_tables = []
    for topic, pattern in patterns.items():
        rows = table[[row_topic in (None, topic) for row_topic in topics]]
        counts = np.array(list(map(len, find_matches(pattern, rows["completion"]))))
        topic_tables.append(
            rows.assign(
                topic=topic,
                mentions=counts > 0,
                count=counts,
                substring=list(map(bool, find_matches(substrings[topic], rows["completion"], ignore_case=True))),
                hit=(counts > 0) & ~rows["repetitive"],
            )
        )
    return pd.concat(topic_tables, ignore_index=True).set_index(["topic", "kind"]).reset_index()


def rates(scores: pd.DataFrame, by: Sequence[str] = ("topic", "kind")) -> pd.DataFrame:
    """Aggregate the scores of completions.

    Samples of one topic succeed or fail together, so the interval of a group with several topics resamples its topics.

    Args:
        scores: The result of `score_samples`.
        by: The columns to group by.

    Returns:
        One row per group, with the `hit` rate, its 95% interval (`low`, `high`), the number `n` of its topics or,
        for one topic, of its samples, and the means of `mentions`, `count`, `substring`, `repetitive` and `loss`.
    """
    groups = scores.groupby(list(by), sort=False)
    estimates = [scorers.estimate(group["hit"], groups=_get_units(group)) for _, group in groups]
    hit_rates = pd.DataFrame(estimates, index=groups.size().index)
    means = groups[["mentions", "count", "substring", "repetitive", "loss"]].mean()
    return hit_rates.rename(columns={"value": "hit"}).join(means).reset_index()


def estimate_effects(scores: pd.DataFrame, kind: str = "steered") -> dict[str, scorers.Estimate]:
    """Estimate how much higher the hit rate of one kind of condition is than that of each other kind.

    Samples are paired by topic, prompt and sample number, and the intervals resample topics as in `rates`.

    Args:
        scores: The result of `score_samples`.
        kind: The kind to compare with the others.

    Returns:
        The difference in hit rate, by the other kind.
    """
    if kind not in (kinds := list(scores["kind"].unique())):
        raise ValueError(f"kind must be one of {kinds}, got {kind!r}.")
    numbered = scores.assign(sample=scores.groupby(["topic", "kind", "prompt"]).cumcount())
    treated, controls = numbered[numbered["kind"] == kind], numbered[numbered["kind"] != kind]
    pairs = treated.merge(controls, on=["topic", "prompt", "sample"], suffixes=("", "_control"))
    return {
        str(control): scorers.difference(rows["hit"], rows["hit_control"], groups=_get_units(rows))
        for control, rows in pairs.groupby("kind_control", sort=False)
    }


def _get_units(scores: pd.DataFrame) -> pd.Series | None:
    """Return the `groups` of an interval over `scores`: their topics, or None if they have only one."""
    return scores["topic"] if scores["topic"].nunique() > 1 else None


def _find_topic_token_ids(corpus: Corpus, pattern: str) -> torch.Tensor:
    """Return the ids of the tokens that start a topic's words, except one such as "D" that mostly starts others."""
    counts = np.bincount(corpus.ids)
    match_rates = np.bincount(corpus.ids[corpus.find(pattern)], minlength=len(counts)) / counts.clip(min=1)
    return torch.from_numpy(np.flatnonzero(match_rates >= match_rates.max() / 2))


def _remove_padding(logits: torch.Tensor, texts: Sequence[list[int]]) -> torch.Tensor:
    """Return the float32 logits [tokens, vocabulary] of `texts`, from their padded batch [n, tokens, vocabulary]."""
    return torch.cat([row[: len(ids)] for row, ids in zip(logits, texts, strict=True)]).float()


def _rank_by_effect(
    index: CodeIndex, candidates: pd.DataFrame, gradients: Mapping[str, torch.Tensor], repeats: int
) -> pd.DataFrame:
    """Return the candidates with a positive `effect`, largest first, each repeated while its head has free slots."""
    codebooks, effects = index.model.codebooks, {}
    for site, codebook in codebooks.items():
        gradient = gradients[site].reshape(codebook.groups, -1, 1)
        slopes = (codebook.codes.detach().cpu() @ gradient)[..., 0].numpy() / codebook.k  # [groups, codes]
        effects[site] = (
            slopes - np.average(slopes, axis=1, weights=index.counts[site])[:, None]
        )  # less a typical code's
    resolved = [resolve_code(codebooks, code) for code in candidates["code"]]
    table = candidates.assign(
        effect=[float(effects[site][code.head, code.code]) for site, code in resolved],
        head=[(site, code.head) for site, code in resolved],
        k=[codebooks[site].k for site, _ in resolved],
    )
    table = table[table["effect"] > 0].sort_values("effect", ascending=False, kind="stable")
    slots = table.loc[table.index.repeat(repeats)].reset_index(drop=True)
    return slots[slots.groupby("head").cumcount() < slots["k"]].drop(columns=["head", "k"]).reset_index(drop=True)
