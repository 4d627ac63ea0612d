"""Select probes on dev entities and score them on test entities, beside the paper's baseline and controls."""

import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from kit.data.splits import SPLIT_NAMES
from kit.probes import PCA, PLS
from kit.probes.base import Array, to_numpy
from kit.scorers import Estimate, estimate
from kit.studies.numeric.folds import Fold, Folds, Indices, create_single_fold
from kit.studies.numeric.transforms import fit_target_transform

type _Split = tuple[Array, Indices, Indices]  # the targets [n], the train rows and the held-out rows
type _Predictions = tuple[Array, Array]  # held-out targets [n], and their predictions [n, k] from 1 to k components


class CrossValidation(NamedTuple):
    """The results of `cross_validate`.

    Attributes:
        dev_r2: The result of `compute_dev_r2`.
        choices: The key of the representation that each fold selected.
        curves: One row per `fold`, `method`, `condition` and `k`, with R² in `dev` and `test`, as in `sweep`.
            `dev_margin` is half the width of the 95% Student's interval over the fold's dev splits, or NaN for one.
        predictions: One row per `method`, `condition` and test entity (`row`), with its `fold`, the `k` that the fold
            selected, the transformed value (`target`) and the `prediction`.
    """

    dev_r2: pd.DataFrame
    choices: list[Hashable]
    curves: pd.DataFrame
    predictions: pd.DataFrame

    def estimate_r2(self, method: str = "PLS", condition: str = "real", *, seed: int = 0) -> Estimate:
        """Compute R² over the test entities of all folds, with a 95% bootstrap interval.

        Args:
            method: "PLS" or "PCA".
            condition: "real", "shuffled labels" or "random representations".
            seed: The seed of the bootstrap.
        """
        rows = self.predictions.groupby(["method", "condition"]).get_group((method, condition))
        return r2(rows["target"], rows["prediction"], seed=seed)


def cross_validate[Key: Hashable](
    x: Mapping[Key, ArrayLike],
    folds: Folds,
    transform: str = "value",
    n_components: int = 50,
    *,
    candidates: Collection[Key] | None = None,
    seed: int = 0,
) -> CrossValidation:
    """Select a representation and a number of components within each fold, and predict the fold's test entities.

    No test entity takes part in fitting its fold's transform or probe, or in selecting them. The PCA baseline and the
    controls of `sweep` use the representation that PLS selected, and each selects its own number of components.

    Args:
        x: Representations [n, d] of `folds.rows` by any key, such as the result of `represent`.
        folds: The result of `create_folds`.
        transform: One of the transforms that `targets` lists. "norm" and "standard" are linear and cannot change R², so
            they leave the values in their own unit, which is the same in every fold.
        n_components: The maximum number of components.
        candidates: The keys of `x` that may be selected. By default, all of them.
        seed: The seed of the controls.

    Returns:
        The dev scores, each fold's choices and the held-out predictions.
    """
    dev_r2 = compute_dev_r2(x, folds, transform, n_components)
    best_r2 = dev_r2.max(axis=1).to_numpy().reshape(len(folds), len(x))  # NaN where a representation is constant
    best_r2 = np.where([candidates is None or key in candidates for key in x], best_r2, np.nan)
    if np.isnan(best_r2).all(axis=1).any():
        raise ValueError(
            f"All entities have the same representation at each of {list(candidates or x)}; "
            "choose a later layer, or a pooling that reads the name or a token after it."
        )
    choices = [list(x)[index] for index in np.nanargmax(best_r2, axis=1)]
    rng = np.random.default_rng(seed)
    curves, predictions = [], []
    for index, (fold, key) in enumerate(zip(folds, choices, strict=True)):
        for condition, (features, values) in _create_conditions(to_numpy(x[key]), folds, fold, rng).items():
            splits = _add_targets(values, [*fold.dev_splits, (fold.train, fold.test)], transform)
            for probe_class in (PLS, PCA):
                *dev_results, (target, test_predictions) = _predict(probe_class(n_components), features, splits)
                scores = {"dev": _pool_r2(dev_results), "test": _pool_r2([(target, test_predictions)])}
                curve = pd.concat(scores, axis=1, join="inner").assign(dev_margin=_compute_r2_margin(dev_results))
                k = curve["dev"].idxmax()
                labels = {"fold": index, "method": probe_class.__name__, "condition": condition}
                curves.append(pd.DataFrame(labels | {"k": curve.index, **curve}))
                columns = {"k": k, "row": fold.test, "target": target, "prediction": test_predictions[:, k - 1]}
                predictions.append(pd.DataFrame(labels | columns))
    return CrossValidation(
        dev_r2, list(choices), pd.concat(curves, ignore_index=True), pd.concat(predictions, ignore_index=True)
    )


def compute_dev_r2[Key: Hashable](
    x: Mapping[Key, ArrayLike], folds: Folds, transform: str = "value", n_components: int = 50
) -> pd.DataFrame:
    """Compute the dev R² of PLS in each fold, for every representation and number of components.

    Args:
        x: Representations [n, d] of `folds.rows` by any key, such as the result of `represent`.
        folds: The result of `create_folds`.
        transform: One of the transforms that `targets` lists.
        n_components: The maximum number of components.

    Returns:
        R² over the entities of all of a fold's dev splits. The index has the fold and then the key, with a level for
        each element of a tuple, and the columns are k. A row is NaN if a split's train representations are equal.
    """
    if invalid_counts := {np.shape(features)[0] for features in x.values()} - {len(folds.rows)}:
        raise ValueError(f"x must have one row for each of the {len(folds.rows)} in folds.rows, got {invalid_counts}.")
    scores = {}
    for index, fold in enumerate(folds):
        splits = _add_targets(folds.rows["value"].to_numpy(), fold.dev_splits, transform)
        for key, features in x.items():
            curve = _pool_r2(_predict(PLS(n_components), np.asarray(to_numpy(features)), splits))
            scores[index, *(key if isinstance(key, tuple) else [key])] = curve
    return pd.DataFrame(scores).T


def dev_curve(x: Mapping[str, ArrayLike], y: Mapping[str, Array], n_components: int = 50) -> pd.Series:
    """Fit PLS on the train split, and compute its dev R² for every number of components.

    Args:
        x: Representations [n, d] by split name, with at least "train" and "dev".
        y: Targets [n] by split name.
        n_components: The maximum number of components.

    Returns:
        R², indexed by k from 1 to the number of components that the data support. It is empty if all train entities
        have the same representation.
    """
    features = np.concatenate([to_numpy(x["train"]), to_numpy(x["dev"])])
    train, dev = np.split(np.arange(len(features)), [len(y["train"])])
    return _pool_r2(_predict(PLS(n_components), features, [(np.concatenate([y["train"], y["dev"]]), train, dev)]))


def sweep(x: Mapping[str, ArrayLike], y: Mapping[str, Array], n_components: int = 50, *, seed: int = 0) -> pd.DataFrame:
    """Compute dev and test R² for every number of components, for PLS and PCA, on the real data and two controls.

    The "shuffled labels" control permutes each split's targets. The "random representations" control replaces each
    split's representations with Gaussian noise of the same overall mean and standard deviation.

    Args:
        x: Representations [n, d] of the train, dev and test splits, by split name.
        y: Targets [n] by split name.
        n_components: The maximum number of components.
        seed: The seed of the controls.

    Returns:
        One row per `method`, `condition` and `k`, with R² in `dev` and `test`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = {split: rng.normal(size=(200, 10)) for split in ("train", "dev", "test")}
        >>> y = {split: rows[:, 0] - rows[:, 1] for split, rows in x.items()}
        >>> curves = kit.studies.numeric.sweep(x, y, n_components=3)
        >>> curves.query("test > 0.9")[["method", "condition", "k"]]
          method condition  k
        0    PLS      real  1
        1    PLS      real  2
        2    PLS      real  3
    """
    folds = create_single_fold({split: pd.DataFrame({"value": y[split]}) for split in SPLIT_NAMES}, pd.DataFrame())
    features = np.concatenate([to_numpy(x[split]) for split in SPLIT_NAMES])
    curves = cross_validate({"x": features}, folds, "value", n_components, seed=seed).curves
    return curves.drop(columns=["fold", "dev_margin"])


def r2(truth: ArrayLike, predictions: ArrayLike, *, seed: int = 0) -> Estimate:
    """Compute R², with a 95% bootstrap interval over entities.

    Args:
        truth: The targets [n].
        predictions: The probe's predictions [n].
        seed: The seed of the bootstrap.

    Returns:
        The estimate, whose value is NaN if `truth` is constant.
    """
    return estimate(
        truth, predictions, statistic=lambda y, y_hat: 1 - np.mean((y - y_hat) ** 2) / (y.var() or np.nan), seed=seed
    )


def components_needed(curve: ArrayLike, shares: tuple[float, ...] = (1, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5)) -> pd.DataFrame:
    """Find the smallest number of components that reaches each fraction of the best R².

    Args:
        curve: R² with 1, 2, … components, as from `dev_curve`.
        shares: The fractions of the best R².

    Returns:
        One row, with a column for each fraction. Every cell is None unless the best R² is positive.
    """
    scores = np.asarray(curve)
    smallest_k = {
        f"{fraction:.0%}": int(np.argmax(scores >= fraction * scores.max())) + 1 if scores.max() > 0 else None
        for fraction in shares
    }
    return pd.DataFrame([smallest_k], index=pd.Index(["smallest k"], name="share of the best R²"))


def _add_targets(values: Array, splits: Sequence[tuple[Indices, Indices]], transform: str) -> list[_Split]:
    """Prepend to each pair of train and held-out rows all `values`, under the transform fitted on its train rows."""
    return [
        (fit_target_transform(values[train], transform, pooled=True)(values), train, held_out)
        for train, held_out in splits
    ]


def _predict(probe: PLS | PCA, x: Array, splits: Sequence[_Split]) -> Iterator[_Predictions]:
    """Fit `probe` on each split's train rows, and predict its held-out rows. k is 0 if the former are equal."""
    tolerance = 1e-4 * np.abs(x).max()  # the rounding error between batches
    fitted_rows = None
    for y, train, held_out in splits:
        x_train = x[train]
        is_constant = np.ptp(x_train, axis=0).max() <= tolerance
        if not is_constant and train is not fitted_rows:  # a fixed split uses one fit for dev and test
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The data support")  # the result's shape shows the supported k
                probe.fit(x_train, y[train])
            fitted_rows = train
        yield y[held_out], np.empty((len(held_out), 0)) if is_constant else probe.predict_cumulative(x[held_out])


def _pool_r2(results: Iterable[_Predictions]) -> pd.Series:
    """Return R² over the rows of all `results`, indexed by each k that all of them support."""
    targets, predictions = zip(*results, strict=True)
    target, max_k = np.concatenate(targets), min(part.shape[1] for part in predictions)
    errors = np.concatenate([part[:, :max_k] for part in predictions]) - target[:, None]
    return pd.Series(1 - np.square(errors).mean(0) / (target.var() or np.nan), index=range(1, max_k + 1))


def _compute_r2_margin(results: Sequence[_Predictions]) -> pd.Series:
    """Return half the width of the 95% Student's interval of R² over `results`, indexed by k."""
    scores = pd.DataFrame([_pool_r2([result]) for result in results])  # [splits, k]
    return scores.sem(skipna=False) * stats.t.ppf(0.975, len(results) - 1)


def _create_conditions(
    x: ArrayLike, folds: Folds, fold: Fold, rng: np.random.Generator
) -> dict[str, tuple[Array, Array]]:
    """Return the representations and values of the real data and of both controls, which never mix the splits."""
    features, values = np.asarray(x, dtype=np.float64), folds.rows["value"].to_numpy()
    others = np.setdiff1d(np.arange(len(values)), [*fold.train, *fold.test])
    blocks = [block for block in (fold.train, others, fold.test) if len(block)]
    shuffled, noise = values.copy(), features.copy()
    for block in blocks:
        shuffled[block] = rng.permutation(values[block])
    for block in blocks:
        noise[block] = rng.normal(features[block].mean(), features[block].std(), features[block].shape)
    return {
        "real": (features, values),
        "shuffled labels": (features, shuffled),
        "random representations": (noise, values),
    }
