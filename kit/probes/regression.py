"""Probes that relate activations to a numeric target: linear ones with a few components, and a smooth curve."""

import warnings
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import interpolate, linalg, special
from sklearn.base import RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, check_scalar, validate_data

from kit.probes.base import Array, Estimator, to_numpy


class _ComponentRegression(RegressorMixin, TransformerMixin, Estimator):
    """Linear regression on a few components, where one fit gives the model for every smaller number of them.

    The scores are t = (x − mean_) @ rotations_.T, and the prediction is target_mean_ + t @ slopes_.
    """

    _fitted_attributes = ("mean_", "rotations_", "directions_", "slopes_", "target_mean_")

    def __init__(self, n_components: int = 2, *, scale: bool = True) -> None:
        self.n_components, self.scale = n_components, scale

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the components in float64, with a warning if the data support fewer than `n_components`.

        Args:
            X: Activations [n, d], with at least three rows.
            y: The target [n].

        Returns:
            The fitted estimator.
        """
        x, target = validate_data(
            self, to_numpy(X), to_numpy(y), dtype=np.float64, y_numeric=True, ensure_min_samples=3
        )
        check_scalar(self.n_components, "n_components", Integral, min_val=1)
        if np.ptp(target) == 0:
            raise ValueError(f"The target is constant: y is {target[0]:g} in all {len(target)} rows.")

        mean, target = x.mean(0), target.astype(np.float64)
        E = x - mean  # [n, d]
        std = np.sqrt(np.einsum("ij,ij->j", E, E) / (len(E) - 1))  # [d], without the copy that `np.std` makes
        is_constant = std <= 1e-12 * np.abs(mean)
        if is_constant.all():
            raise ValueError(
                f"All {len(x)} rows of X have the same activations; read a token at or after the first that differs."
            )
        column_scales = np.where(is_constant | (not self.scale), 1.0, std)
        E *= np.where(is_constant, 0.0, 1 / column_scales)

        R, P, q = self._compute_components(E, target - target.mean(), min(self.n_components, len(E) - 1, E.shape[1]))
        if not len(q):
            raise ValueError("No column of X covaries with y.")
        if len(q) < self.n_components:
            warnings.warn(f"The data support {len(q)} of the {self.n_components} requested components.", stacklevel=2)
        signs = np.where(q < 0, -1.0, 1.0)[:, None]  # orient each component so that the target increases along it
        self.mean_, self.target_mean_ = mean, np.asarray(target.mean())
        self.rotations_, self.directions_ = signs * R / column_scales, signs * P * column_scales
        self.slopes_ = np.abs(q)
        return self

    def _compute_components(self, E: Array, f: Array, k: int) -> tuple[Array, Array, Array]:
        """Return rotations R, loadings P and slopes q of up to `k` components of the centred E [n, d] and f [n]."""
        raise NotImplementedError

    @property
    def n_components_(self) -> int:
        """The number of fitted components, k."""
        return len(self.slopes_)

    @property
    def coef_(self) -> Array:
        """The coefficients [d] of the prediction from all components."""
        return self.slopes_ @ self.rotations_

    @property
    def intercept_(self) -> float:
        """The intercept of the prediction from all components."""
        return float(self.target_mean_ - self.mean_ @ self.coef_)

    def transform(self, X: ArrayLike) -> Array:
        """Project activations onto the components.

        Args:
            X: Activations [n, d].

        Returns:
            The scores [n, k].
        """
        check_is_fitted(self, "slopes_")
        return (validate_data(self, to_numpy(X), dtype=np.float64, reset=False) - self.mean_) @ self.rotations_.T

    def predict(self, X: ArrayLike, k: int | None = None) -> Array:
        """Predict the target from the first `k` components.

        Args:
            X: Activations [n, d].
            k: The number of components, from 1 to `n_components_`. None selects all of them.

        Returns:
            The predictions [n].
        """
        scores = self.transform(X)
        k = check_scalar(self.n_components_ if k is None else k, "k", Integral, min_val=1, max_val=self.n_components_)
        return self.target_mean_ + scores[:, :k] @ self.slopes_[:k]

    def predict_cumulative(self, X: ArrayLike) -> Array:
        """Predict the target from every number of components, without refitting.

        Args:
            X: Activations [n, d].

        Returns:
            The predictions [n, k], with 1, 2, …, k components.
        """
        scores = self.transform(X)
        return self.target_mean_ + np.cumsum(scores * self.slopes_, axis=1)

    def sweep(self, X: ArrayLike, y: ArrayLike) -> Array:
        """Compute R² for every number of components, without refitting.

        Args:
            X: Activations [n, d].
            y: The target [n].

        Returns:
            R² on these rows [k], with 1, 2, …, k components.
        """
        predictions = self.predict_cumulative(X)  # [n, k]
        target = np.asarray(to_numpy(y), dtype=np.float64).ravel()
        check_consistent_length(predictions, target)
        if not 0 < np.ptp(target) < np.inf:
            raise ValueError(f"y must have a finite, non-zero range, got {target.min():g} to {target.max():g}.")
        return 1 - ((predictions - target[:, None]) ** 2).mean(0) / target.var()


class PLS(_ComponentRegression):
    """Regress one target on the directions that covary most with it, by partial least squares.

    The first k components equal those of scikit-learn's `PLSRegression(k)`. Fitted attributes are in activation
    units, whether or not the columns are scaled for fitting.

    Args:
        n_components: The maximum number of components, k.
        scale: Whether to standardise each column for fitting.

    Attributes:
        rotations_: [k, d], which read the scores: t = (x − mean_) @ rotations_.T.
        directions_: [k, d], which change them: adding α · directions_[j] increases score j by α, and no other score.
        slopes_: [k], the change in the target per unit of each score, which is never negative.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 8))
        >>> y = x[:, 0] - 2 * x[:, 1]
        >>> probe = kit.probes.PLS(n_components=3).fit(x[:150], y[:150])
        >>> probe.sweep(x[150:], y[150:]).round(2)
        array([0.99, 1.  , 1.  ])
    """

    def _compute_components(self, E: Array, f: Array, k: int) -> tuple[Array, Array, Array]:
        # Dayal and MacGregor's kernel algorithm deflates only the covariance Eᵀf, so E is never rewritten.
        R, P, q = np.zeros((k, E.shape[1])), np.zeros((k, E.shape[1])), np.zeros(k)
        covariance = f @ E  # [d]
        tolerance = 1e-11 * np.linalg.norm(covariance)
        for j in range(k):
            if (norm := np.linalg.norm(covariance)) <= tolerance:
                return R[:j], P[:j], q[:j]
            weights = covariance / norm
            R[j] = weights - (P[:j] @ weights) @ R[:j]
            t = E @ R[j]  # the scores [n]
            P[j], q[j] = t @ E / (t @ t), t @ f / (t @ t)
            covariance = covariance - q[j] * (t @ t) * P[j]
        return R, P, q


class PCA(_ComponentRegression):
    """Regress one target on the principal components, as a baseline that selects directions without the target.

    It has the same methods and fitted attributes as `PLS`.

    Args:
        n_components: The maximum number of components, k.
        scale: Whether to standardise each column for fitting.
    """

    def _compute_components(self, E: Array, f: Array, k: int) -> tuple[Array, Array, Array]:
        is_wide = E.shape[1] > len(E)
        gram = E @ E.T if is_wide else E.T @ E  # the smaller of [n, n] and [d, d]
        eigenvalues, eigenvectors = linalg.eigh(gram, subset_by_index=(len(gram) - k, len(gram) - 1))
        indices = np.flatnonzero(eigenvalues > 1e-12 * eigenvalues[-1])[::-1]  # non-zero, in descending order
        eigenvalues, eigenvectors = eigenvalues[indices], eigenvectors.T[indices]
        axes = eigenvectors @ E / np.sqrt(eigenvalues)[:, None] if is_wide else eigenvectors  # [k, d]
        return axes, axes, axes @ (f @ E) / eigenvalues


class Curve(Estimator):
    """Trace the mean activation as a function of the target, by local linear regression.

    Use it for a property whose path through activation space is not a straight line.

    Args:
        low: The target's value at the start of the curve.
        high: The target's value at the end of the curve.
        bandwidth: The standard deviation of the Gaussian kernel, in the target's unit.
        rank: The number of the curve's principal directions to keep in `basis_`.
        n_knots: The number of evenly spaced values at which the curve is estimated.

    Attributes:
        knots_: [n_knots], the values from `low` to `high`.
        points_: [n_knots, d], the mean activation at each knot.
        basis_: [rank, d], the curve's principal directions, which are orthonormal.

    Example:
        >>> angles = np.linspace(0, np.pi, 200)
        >>> x = np.column_stack([np.cos(angles), np.sin(angles)])
        >>> curve = kit.probes.Curve(0, np.pi, bandwidth=0.05, rank=2).fit(x, angles)
        >>> curve.at([np.pi / 3]).round(1)
        array([[0.5, 0.9]])
    """

    _fitted_attributes = ("mean_", "knots_", "points_", "basis_")

    def __init__(self, low: float, high: float, *, bandwidth: float, rank: int = 4, n_knots: int = 41) -> None:
        self.low, self.high, self.bandwidth, self.rank, self.n_knots = low, high, bandwidth, rank, n_knots

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Estimate the curve in float64.

        Args:
            X: Activations [n, d], with at least three rows.
            y: The target [n], with at least one value from `low` to `high`.

        Returns:
            The fitted estimator.
        """
        x, target = validate_data(
            self, to_numpy(X), to_numpy(y), dtype=np.float64, y_numeric=True, ensure_min_samples=3
        )
        if not self.low < self.high:
            raise ValueError(f"low must be less than high, got low={self.low}, high={self.high}.")
        if not self.bandwidth > 0:
            raise ValueError(f"bandwidth must be positive, got bandwidth={self.bandwidth}.")
        check_scalar(self.rank, "rank", Integral, min_val=1, max_val=self.n_knots - 1)
        if not ((self.low <= target) & (target <= self.high)).any():
            raise ValueError(
                f"No value of y lies between low={self.low:g} and high={self.high:g}; "
                f"they span {target.min():g} to {target.max():g}."
            )
        self.knots_ = np.linspace(self.low, self.high, self.n_knots)
        offsets = (target - self.knots_[:, None]) / self.bandwidth  # [n_knots, n]
        weights = special.softmax(-np.square(offsets) / 2, axis=1)
        means = (weights * offsets).sum(1, keepdims=True)  # [n_knots, 1]
        variances = (weights * np.square(offsets - means)).sum(1, keepdims=True)
        # The ridge term, 0.01, keeps the slope finite where a knot has only one value near it.
        self.points_ = (weights * (1 - means * (offsets - means) / (variances + 0.01))) @ x
        self.mean_ = self.points_.mean(0)
        self.basis_ = np.linalg.svd(self.points_ - self.mean_, full_matrices=False).Vh[: self.rank]
        return self

    def at(self, values: ArrayLike, gain: float = 1) -> Array:
        """Evaluate the curve, interpolating linearly between its knots.

        Args:
            values: Values of the target [n], from `low` to `high`.
            gain: Multiplies each point's offset from the curve's mean.

        Returns:
            The points [n, d].
        """
        check_is_fitted(self, "points_")
        points = interpolate.interp1d(self.knots_, self.points_, axis=0)(to_numpy(values))
        return self.mean_ + gain * (points - self.mean_)
