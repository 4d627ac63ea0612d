"""Label a concept, erase it from the representations h, and measure which contrasts depended on it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.linalg
import sklearn
from numpy.typing import ArrayLike, NDArray
from sklearn import base, linear_model, model_selection, pipeline
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from kit import cache, data, probes, scorers, store
from kit.probes.base import Array
from kit.studies.contrastive import foils, spans, tasks

type ArraysBySplit = Mapping[str, NDArray[np.generic]]

_FOLD_COUNT = 5
_PENALTIES = np.logspace(7, -8, 16)  # of the probe; the smallest reach units that are almost constant
# LEACE leaves the sampling error of its class means in every dimension that it keeps. With k dimensions and n train
# rows, the best linear probe gains about 0.4 √(k / n) over the majority rate, which is 1.8 points at this ratio.
_ROWS_PER_COMPONENT = 500


@dataclass(frozen=True)
class Erasure:
    """An erasure holds the test results of one method, which is fitted on the train split once per seed.

    Attributes:
        erasers: The fitted eraser for each seed. Only the first is truncated, since truncation changes no logit.
        probe: The test accuracy of a ridge probe for the concept, fitted on dev after the first eraser.
        probe_correct: Whether that probe is right about each test row, [n].
        accuracy: The task accuracy after erasure, averaged over seeds, or NaN if the texts are unlabelled.
        pairs: The `pair_effects` of the erasure, with a column per seed.
    """

    erasers: list[probes.Eraser]
    probe: scorers.Estimate
    probe_correct: NDArray[np.bool_]
    accuracy: float
    pairs: pd.DataFrame

    def summary(self) -> dict[str, float]:
        """Summarise the erasure as one row of a table.

        Returns:
            The eraser's rank, both accuracies, and the largest absolute pair effect × 100: its mean over seeds, and
            its minimum and maximum, which are NaN for a single seed.
        """
        largest_effects = self.pairs.abs().max()  # [seeds]
        return {
            "rank": self.erasers[0].rank_,
            "probe": self.probe.value,
            "task accuracy": self.accuracy,
            "largest pair δ × 100": 100 * largest_effects.mean(),
            "least over seeds": 100 * largest_effects.min() if len(self.erasers) > 1 else np.nan,
            "most over seeds": 100 * largest_effects.max() if len(self.erasers) > 1 else np.nan,
        }


def concept_labels(task: tasks.Task, concept: str) -> ArraysBySplit:
    """Label every row of a task with a concept.

    Args:
        task: The result of `load_task`.
        concept: A column of the task's table. For pairs it may also be "overlap" (all of the hypothesis's content words
            are in the premise) or "hypothesis_only" (a model that sees no premise predicts the label correctly).

    Returns:
        Each split's labels [n]: strings for a column, and otherwise booleans.

    Example:
        >>> task = kit.studies.contrastive.load_task("biographies", sizes=(80, 80, 80))
        >>> int((kit.studies.contrastive.concept_labels(task, "gender")["train"] == "female").sum())
        40
    """
    if task.splits.train.empty or task.splits.dev.empty:
        raise ValueError(
            f"Erasure needs train and dev rows, and {task.name} lacks them; load it with shares=(0.6, 0.2)."
        )
    if concept == "hypothesis_only":
        task.require_labels("The concept 'hypothesis_only'")
    rows = pd.concat(task.splits)  # indexed by (split, row)
    pair_concepts = {"overlap": _label_overlap, "hypothesis_only": _label_hypothesis_only} if task.paired else {}
    if column := data.tables.SourceTable(rows, task.name).find_column(concept):
        values = data.tables.normalize_labels(rows[column])
    elif concept in pair_concepts:
        values = pd.Series(pair_concepts[concept](rows), rows.index)
    else:
        choices = [*task.splits.train.columns.drop(["text", "pair"], errors="ignore"), *pair_concepts]
        raise ValueError(f"{task.name} has no concept {concept!r}; choose from {', '.join(choices)}.")
    if blank_count := values.isna().sum():
        raise ValueError(f"concept={concept!r} is blank in {blank_count} rows of {task.name}; fill or remove them.")
    for split in ("train", "dev"):
        if len(distinct := values[split].unique()) < 2:
            raise ValueError(f"concept={concept!r} has one value ({distinct[0]}) in the {split} split of {task.name}.")
    return {split: np.array(values[split].tolist()) for split in task.splits}


def erasures(
    head: probes.Head,
    h: ArraysBySplit,
    concept: ArraysBySplit,
    classes: ArrayLike | None = None,
    *,
    component_count: int | None = None,
    control_seeds: int = 10,
    max_iterations: int = 20,
    centre: bool = True,
    seed: int = 0,
) -> dict[str, Erasure]:
    """Erase a concept with LEACE and with INLP, and run the controls of both.

    LEACE equalises the class means of the train rows, and a probe can read their sampling error in other rows. So the
    result is also truncated: it keeps only the directions that `head` reads and the largest principal components.
    LEACE's controls lose the same minor components, so they have its rank.

    Args:
        head: The classifier's final layer.
        h: The representations [n, d] of "train", "dev" and "test".
        concept: The concept's labels [n] in the same splits, from `concept_labels`.
        classes: The true class indices [n] of the test split, or None if the texts are unlabelled.
        component_count: The number of principal components to keep. None selects one for every 500 train rows.
        control_seeds: The number of seeds for each control.
        max_iterations: As in `INLP`.
        centre: As in `INLP`.
        seed: The first seed of each eraser.

    Returns:
        The results under "nothing", "LEACE, untruncated", "LEACE", "LEACE, shuffled labels", "random, LEACE's rank",
        "INLP" and "random, INLP's rank".
    """
    component_count = len(h["train"]) // _ROWS_PER_COMPONENT if component_count is None else component_count
    sklearn.utils.check_scalar(component_count, "component_count", (int, np.integer), min_val=0)
    run_eraser = functools.partial(evaluate_eraser, head, h, concept, classes)

    untruncated = run_eraser(probes.LEACE(seed=seed))
    leace = untruncated.erasers[0]
    # Truncation preserves LEACE's readers, so that the controls keep the directions that best predict the concept.
    preserved = np.concatenate([head.weight, leace.readers_])
    minor_components = _find_minor_components(leace.transform(h["train"]), preserved, component_count)
    run_truncated = functools.partial(run_eraser, minor_components=minor_components)
    inlp = run_eraser(probes.INLP(max_iterations=max_iterations, centre=centre, seed=seed))
    return {
        "nothing": run_eraser(probes.RandomEraser(0)),
        "LEACE, untruncated": untruncated,
        "LEACE": run_truncated(probes.LEACE(shrinkage=leace.shrinkage_, seed=seed)),
        "LEACE, shuffled labels": run_truncated(
            probes.LEACE(shrinkage=leace.shrinkage_, shuffle=True, seed=seed), control_seeds
        ),
        "random, LEACE's rank": run_truncated(probes.RandomEraser(leace.rank_, seed=seed), control_seeds),
        "INLP": inlp,
        "random, INLP's rank": run_eraser(
            probes.RandomEraser(inlp.erasers[0].rank_, centre=centre, seed=seed), control_seeds
        ),
    }


def majority(concept: ArraysBySplit) -> scorers.Estimate:
    """Compute the accuracy of always predicting a concept's most frequent test value, the baseline for a probe.

    Args:
        concept: The result of `concept_labels`.

    Returns:
        The fraction of test rows that have that value, with its 95% interval.
    """
    values, counts = np.unique(concept["test"], return_counts=True)
    return scorers.estimate(concept["test"] == values[counts.argmax()])


def export_arrays(folder: store.PathLike, arrays: Mapping[str, Mapping[str, ArrayLike]]) -> None:
    """Write arrays as `<name>_<split>.npy` files that load without pickle.

    Args:
        folder: The output directory.
        arrays: The arrays by name, and then by split.
    """
    for name, arrays_by_split in arrays.items():
        for split, values in arrays_by_split.items():
            store.save_array(Path(folder) / f"{store.file_name(name)}_{split}.npy", values)


def evaluate_eraser(
    head: probes.Head,
    h: ArraysBySplit,
    concept: ArraysBySplit,
    classes: ArrayLike | None,
    eraser: probes.Eraser,
    seed_count: int = 1,
    minor_components: ArrayLike | None = None,
) -> Erasure:
    """Fit a copy of `eraser` on train for each of `seed_count` seeds, and measure its effect on test.

    The first copy, which the probe tests, also projects out `minor_components` [k, d], which `head` must not read.
    """
    erasers = [
        base.clone(eraser).set_params(seed=eraser.seed + offset).fit(h["train"], concept["train"])
        for offset in range(seed_count)
    ]
    if minor_components is not None:
        erasers[0] = erasers[0].project_out(minor_components)
    erased_test = [fitted.transform(h["test"]) for fitted in erasers]  # [seeds][n, d]
    predictions = np.array([head.logits(erased).argmax(1) for erased in erased_test])  # [seeds, n]
    probe_correct = evaluate_probe({"dev": erasers[0].transform(h["dev"]), "test": erased_test[0]}, concept)
    return Erasure(
        erasers,
        probe=scorers.estimate(probe_correct),
        probe_correct=probe_correct,
        accuracy=np.nan if classes is None else float(np.mean(predictions == np.asarray(classes))),
        pairs=pd.concat(
            [foils.pair_effects(foils.foil_matrix(head, h["test"], erased)) for erased in erased_test], axis=1
        ),
    )


def evaluate_probe(h: ArraysBySplit, concept: ArraysBySplit) -> NDArray[np.bool_]:
    """Return whether a ridge probe is right about each test row. It is fitted and cross-validated on dev."""
    h_dev, h_test = (np.asarray(h[split], np.float64) for split in ("dev", "test"))
    scale = np.std(h_dev - h_dev.mean(0)) or 1
    # RidgeClassifierCV cannot select the penalty by accuracy when there are two classes. Here the one-hot targets are
    # repeated for each penalty, so that one SVD per fold serves them all.
    targets = pd.get_dummies(concept["dev"], dtype=float)  # [n, values]
    scores = model_selection.cross_val_predict(
        linear_model.Ridge(_PENALTIES.repeat(targets.shape[1]), solver="svd"),
        h_dev / scale,
        np.tile(targets, len(_PENALTIES)),
        cv=model_selection.KFold(min(_FOLD_COUNT, len(h_dev)), shuffle=True, random_state=0),
    ).reshape(len(h_dev), len(_PENALTIES), -1)
    accuracies = (targets.to_numpy().argmax(1) == scores.argmax(2).T).mean(1)  # [penalties]
    penalty = _PENALTIES[accuracies.argmax()]  # the largest wins a tie
    probe = linear_model.RidgeClassifier(penalty, solver="svd").fit(h_dev / scale, concept["dev"])
    return probe.predict(h_test / scale) == concept["test"]


def has_full_overlap(premise: str, hypothesis: str) -> bool:
    """Return whether the content words of `hypothesis` are a non-empty subset of those of `premise`."""
    return set() < _extract_content_words(hypothesis) <= _extract_content_words(premise)


def _find_minor_components(h: Array, preserved: Array, kept_count: int) -> Array:
    """Return the principal components [k, d] of `h` orthogonal to `preserved`, without the `kept_count` largest."""
    complement = scipy.linalg.null_space(preserved)  # [d, m], orthonormal columns
    coordinates = (h - h.mean(0)) @ complement  # [n, m]
    _, eigenvectors = np.linalg.eigh(coordinates.T @ coordinates)  # in ascending order of variance
    return (complement @ eigenvectors).T[::-1][kept_count:]


def _extract_content_words(text: str) -> set[str]:
    words = (text[start:end].casefold().replace("’", "'") for start, end in spans.find_word_spans(text))
    stems = {word.removesuffix("'s") for word in words if not word.endswith("n't")}
    return stems - ENGLISH_STOP_WORDS - {"did", "does"}


def _label_overlap(rows: pd.DataFrame) -> NDArray[np.bool_]:
    return np.array(list(map(has_full_overlap, rows.text, rows.pair)))


def _label_hypothesis_only(rows: pd.DataFrame) -> NDArray[np.bool_]:
    """Return whether a bag-of-words model of the hypothesis predicts each row's label. The result is cached.

    Each of five models omits one fold of train, and labels that fold and a fifth of dev and test, so that the concept
    has the same meaning in all three splits. `rows` is indexed by (split, row).
    """

    def write_labels(path: Path) -> None:
        folds = rows.text.groupby(level=0).transform(data.splits.assign_folds, _FOLD_COUNT).to_numpy()
        is_correct = np.zeros(len(rows), bool)
        for fold in range(_FOLD_COUNT):
            train = rows[folds != fold].loc["train"]
            model = pipeline.make_pipeline(
                TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression(class_weight="balanced")
            ).fit(train.pair, train.label.to_numpy(str))
            is_correct |= (folds == fold) & (model.predict(rows.pair) == rows.label.to_numpy(str))
        store.save_array(path, is_correct)

    key = rows[["text", "pair", "label"]].reset_index().to_numpy().tolist()
    return cache.load_or_compute(
        cache.get_cache_path("hypothesis_only", sklearn.__version__, key), write_labels, np.load
    )
