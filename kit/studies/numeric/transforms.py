"""Increasing transforms of a property's values, which are fitted on train rows only."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special
from sklearn.preprocessing import QuantileTransformer

from kit.probes.base import Array
from kit.studies.numeric.properties import Property

type Transform = Callable[[Array], Array]

TRANSFORMS = ("value", "log", "power", "quantile", "quantile_normal", "norm", "standard")
"""The names of the transforms that `targets` and `fit_target_transform` accept."""

_TIE_BREAK_WEIGHT = 1e-9  # far below any effect on a probe, and far above float64's resolution
_MAX_EXPONENT = 300  # of e in the power transform, so that its variance stays finite in float64


def targets(prop: Property, transform: str = "value") -> dict[str, Array]:
    """Apply an increasing transform, fitted on the train split only, to a property's values.

    Args:
        prop: The property.
        transform: "value" (unchanged), "log" (signed log1p), "power" (Yeo-Johnson), "quantile" (uniform ranks),
            "quantile_normal" (Gaussian ranks), "norm" (min-max) or "standard" (z-scores).

    Returns:
        The transformed values [n] of each split, by split name.
    """
    apply_transform = fit_target_transform(prop.train["value"], transform)
    return prop.map(lambda rows: apply_transform(rows["value"].to_numpy()))


def fit_target_transform(train_values: ArrayLike, transform: str, *, pooled: bool = False) -> Transform:
    """Fit a strictly increasing transform, which keeps values distinct outside the train range too.

    Args:
        train_values: The values [n] to fit on.
        transform: One of the transforms that `targets` lists.
        pooled: Whether the targets of several folds will be pooled. "norm" and "standard" then leave the values
            unchanged, since an offset that differs between folds would count as explained variance.

    Returns:
        A function from an array of values [m] to their targets [m].

    Example:
        >>> apply_transform = kit.studies.numeric.fit_target_transform([1990, 2000, 2020], "quantile")
        >>> apply_transform(np.array([2000, 2010])).round(2)
        array([0.5 , 0.75])
    """
    if transform not in TRANSFORMS:
        raise ValueError(f"Unknown transform {transform!r}; choose from {', '.join(TRANSFORMS)}.")
    train = np.asarray(train_values, dtype=np.float64)
    if np.ptp(train) == 0:
        raise ValueError(f"The target is constant: it is {train[0]:g} in all {len(train)} train rows.")
    closed_forms: dict[str, Transform] = {
        "value": lambda values: values,
        "log": _compute_signed_log,
        "norm": lambda values: (values - train.min()) / np.ptp(train),
        "standard": lambda values: (values - train.mean()) / train.std(),
    }
    if transform in closed_forms:
        return closed_forms["value" if pooled and transform in ("norm", "standard") else transform]
    # Ranks are constant outside the train range, and a power can saturate in float64, so a small term breaks ties.
    saturating = _fit_power(train) if transform == "power" else _fit_quantiles(train, transform == "quantile_normal")
    return lambda values: saturating(values) + _TIE_BREAK_WEIGHT * np.arcsinh(closed_forms["standard"](values))


def _compute_signed_log(values: Array) -> Array:
    return np.sign(values) * np.log1p(np.abs(values))


def _fit_quantiles(train: Array, is_normal: bool) -> Transform:
    """Fit the empirical distribution function, followed by the Gaussian quantile function if `is_normal`."""
    transformer = QuantileTransformer(n_quantiles=min(len(train), 1000), subsample=None).fit(train[:, None])

    def apply_transform(values: Array) -> Array:
        ranks = transformer.transform(values[:, None]).ravel()
        # scikit-learn's Gaussian output merges all values within an absolute 1e-7 of either end of the range.
        return special.ndtri(ranks.clip(1e-7, 1 - 1e-7)) if is_normal else ranks

    return apply_transform


def _fit_power(train: Array) -> Transform:
    """Fit a standardised Yeo-Johnson transform by maximum likelihood.

    With t = sign(x) log(1 + |x|), the transform is (exp(r t) − 1) / r, where r is λ for t ≥ 0 and λ − 2 otherwise.
    Measuring t from the train value nearest to 0 changes it by an affine map only, and avoids the cancellation that
    merges values far from 0, such as recent years. Outside the train range it continues along its tangent in t,
    because a large |λ| would turn one held-out outlier into a target of astronomical size.
    """
    train_logs = _compute_signed_log(train)
    low, high = train_logs.min(), train_logs.max()
    origin = np.clip(0, low, high)

    def compute_power(logs: Array, power: float) -> tuple[Array, Array]:
        """Return the transform with λ = `power`, and the logarithm of its derivative with respect to t."""
        clipped = logs.clip(low, high)
        log_slopes = np.where(clipped >= 0, power, power - 2) * (clipped - origin)
        return (clipped - origin) * special.exprel(log_slopes) + np.exp(log_slopes) * (logs - clipped), log_slopes

    def compute_negative_log_likelihood(exponent: float) -> float:
        transformed, log_slopes = compute_power(train_logs, exponent / (high - low))
        return np.log(transformed.std()) - log_slopes.mean()

    bounds = (-_MAX_EXPONENT, _MAX_EXPONENT)
    power = optimize.minimize_scalar(compute_negative_log_likelihood, bounds=bounds).x / (high - low)
    fitted = compute_power(train_logs, power)[0]
    return lambda values: (compute_power(_compute_signed_log(values), power)[0] - fitted.mean()) / fitted.std()
