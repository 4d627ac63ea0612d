"""Linear concept erasure: remove from representations what a linear probe could read. All erasers fit in float64."""

import copy
import functools
import warnings
from typing import Self

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike, NDArray
from sklearn import base, exceptions, linear_model, model_selection
from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data

from kit.probes.base import Array, Estimator, check_labels_present, to_numpy

_MAX_CLASSES = 100  # a concept with more values is a quantity or an identifier
_SHRINKAGE_GRID = (0.001, 0.01, 0.1, 0.5, 0.8, 0.95, 0.99)


class Eraser(base.OneToOneFeatureMixin, base.TransformerMixin, Estimator):
    """The base class of the erasers, which all compute h′ = h − (h − mean_) @ readers_.T @ writers_.

    Attributes:
        mean_: The point [d] that the eraser leaves unchanged.
        readers_: The directions [rank, d] along which the concept is measured.
        writers_: The directions [rank, d] along which it is subtracted.
    """

    _fitted_attributes = ("mean_", "readers_", "writers_")
    centre, shuffle, seed = True, False, 0  # for subclasses that do not take these arguments

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Estimate the directions to erase.

        Args:
            X: Representations [n, d], as an array or a tensor.
            y: Concept labels [n], with 2 to 100 distinct values. `SpanEraser` and `RandomEraser` ignore them.

        Returns:
            This eraser, fitted.
        """
        h = validate_data(self, to_numpy(X), dtype=np.float64, ensure_min_samples=2 if self.centre else 1)
        self.readers_, self.writers_ = self._compute_factors(h, y)
        self.mean_ = h.mean(0) if self.centre else np.zeros(h.shape[1])
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Erase the concept from representations.

        Args:
            X: Representations [n, d], as an array or a tensor.

        Returns:
            The erased representations [n, d].
        """
        check_is_fitted(self, "readers_")
        h = validate_data(self, to_numpy(X), dtype=np.float64, reset=False)
        return h - (h - self.mean_) @ self.readers_.T @ self.writers_

    def project_out(self, directions: ArrayLike) -> Self:
        """Extend the fitted eraser, so that it also removes fixed directions from its output.

        Args:
            directions: Orthonormal rows [k, d], as an array or a tensor.

        Returns:
            A copy whose `rank_` is larger by k. Fitting it again discards the directions.
        """
        check_is_fitted(self, "readers_")
        basis = validate_data(self, to_numpy(directions), dtype=np.float64, reset=False, ensure_min_samples=0)
        if not np.allclose(basis @ basis.T, np.eye(len(basis)), atol=1e-5):
            raise ValueError("The rows of directions must be orthonormal; use scipy.linalg.orth(directions.T).T.")
        extended = copy.copy(self)
        extended.readers_ = np.concatenate([self.readers_, basis - basis @ self.writers_.T @ self.readers_])
        extended.writers_ = np.concatenate([self.writers_, basis])
        return extended

    @property
    def rank_(self) -> int:
        """The number of directions that the fitted eraser changes."""
        return len(self.readers_)

    def _compute_factors(self, h: Array, y: ArrayLike | None) -> tuple[Array, Array]:
        """Return `readers_` and `writers_` for the uncentred representations `h` [n, d]."""
        raise NotImplementedError

    def _encode_labels(self, y: ArrayLike | None, row_count: int) -> NDArray[np.intp]:
        """Validate `y` and return each row's class index, permuted if `shuffle` is set."""
        labels = np.asarray(to_numpy(y))
        if labels.shape != (row_count,):
            raise ValueError(f"y must have one label for each of the {row_count} rows, got shape {labels.shape}.")
        check_labels_present(y)
        values, classes = np.unique(labels, return_inverse=True)
        if len(values) == 1:
            raise ValueError(f"y has one value ({values[0]}) in all {row_count} rows, so there is nothing to erase.")
        if len(values) > _MAX_CLASSES:
            raise ValueError(f"y has {len(values)} values; group them into at most {_MAX_CLASSES} classes.")
        return np.random.default_rng(self.seed).permutation(classes) if self.shuffle else classes


class LEACE(Eraser):
    """LEACE makes the smallest change that gives every class the same mean (Belrose et al., 2023).

    Args:
        shrinkage: The weight, from 0 to 1, of a multiple of the identity in the covariance estimate. Too little
            equalises the means along noise directions, and leaves the concept in unseen rows. None selects the
            smallest value that erases nearly as well as the best in cross-validation.
        shuffle: Whether to fit to permuted labels, as a control.
        seed: Seeds the permutation and the cross-validation folds.

    Attributes:
        shrinkage_: The shrinkage that was used.

    Example:
        >>> h = [[0.0, 1.0], [0.0, 3.0], [2.0, 1.0], [2.0, 3.0]]
        >>> kit.probes.LEACE().fit_transform(h, ["a", "a", "b", "b"]).round(6).tolist()
        [[1.0, 1.0], [1.0, 3.0], [1.0, 1.0], [1.0, 3.0]]
    """

    def __init__(self, *, shrinkage: float | None = None, shuffle: bool = False, seed: int = 0) -> None:
        self.shrinkage, self.shuffle, self.seed = shrinkage, shuffle, seed

    def _compute_factors(self, h: Array, y: ArrayLike | None) -> tuple[Array, Array]:
        classes = self._encode_labels(y, len(h))
        centered = h - h.mean(0)
        self.shrinkage_ = self._select_shrinkage(centered, classes) if self.shrinkage is None else self.shrinkage
        if not 0 <= self.shrinkage_ <= 1:
            raise ValueError(f"shrinkage must be in [0, 1], got {self.shrinkage_}.")
        eigenvalues, eigenvectors = _decompose_covariance((centered.T @ centered / len(h)).tobytes(), h.shape[1])
        return _solve_leace(eigenvalues, eigenvectors, _compute_mean_differences(centered, classes), self.shrinkage_)

    def _select_shrinkage(self, h: Array, classes: NDArray[np.intp]) -> float:
        """Return the smallest shrinkage whose held-out residual exceeds the best by at most 1% of the unerased one."""
        if (fold_count := min(4, int(np.bincount(classes).min()))) < 2:
            return 0.5  # a class with one row cannot be held out
        folds = model_selection.StratifiedKFold(fold_count, shuffle=True, random_state=self.seed)
        residuals, unerased_residual = np.zeros(len(_SHRINKAGE_GRID)), 0.0
        for train_indices, validation_indices in folds.split(h, classes):
            eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(h[train_indices].T, bias=True)))
            train_differences = _compute_mean_differences(h[train_indices], classes[train_indices])
            held_out = _compute_mean_differences(h[validation_indices], classes[validation_indices])
            unerased_residual += np.square(held_out).sum()
            factors = (_solve_leace(eigenvalues, eigenvectors, train_differences, value) for value in _SHRINKAGE_GRID)
            residuals += [np.square(held_out - held_out @ readers.T @ writers).sum() for readers, writers in factors]
        return _SHRINKAGE_GRID[np.argmax(residuals <= residuals.min() + 0.01 * unerased_residual)]


class INLP(Eraser):
    """INLP repeatedly fits a linear probe and projects out its weights (Ravfogel et al., 2020).

    Args:
        max_iterations: The maximum number of probes to project out.
        tolerance: Fitting stops once a probe's accuracy on a held-out fifth of the rows is at most this far above the
            majority rate.
        centre: Whether to preserve the mean. Otherwise the mean is projected too, which shifts every logit.
        shuffle: Whether to fit to permuted labels, as a control.
        seed: Seeds the permutation and the held-out split.

    Attributes:
        accuracies_: The held-out accuracy of each probe.
        converged_: Whether the last probe was within `tolerance`.
    """

    def __init__(
        self,
        *,
        max_iterations: int = 20,
        tolerance: float = 0.01,
        centre: bool = True,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        self.max_iterations, self.tolerance = max_iterations, tolerance
        self.centre, self.shuffle, self.seed = centre, shuffle, seed

    def _compute_factors(self, h: Array, y: ArrayLike | None) -> tuple[Array, Array]:
        classes = self._encode_labels(y, len(h))
        if (counts := np.bincount(classes)).min() < 2 or counts.mean() < 5:
            raise ValueError(f"y needs 2 rows in every class and 5 on average for a held-out split, got {counts}.")
        centered = h - h.mean(0)
        x_train, x_validation, y_train, y_validation = model_selection.train_test_split(
            centered / (centered.std() or 1), classes, test_size=0.2, stratify=classes, random_state=self.seed
        )
        majority_rate = np.bincount(y_validation).max() / len(y_validation)
        basis = np.zeros((0, h.shape[1]))  # [rank, d], orthonormal
        self.accuracies_: list[float] = []
        for iteration in range(self.max_iterations + 1):
            # An unconverged probe still gives a direction that predicts the concept.
            with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
                # The weights set the penalty to C=0.1, a parameter that scikit-learn 1.10 replaces with `alpha`.
                probe = linear_model.LogisticRegression().fit(x_train, y_train, np.full(len(x_train), 0.1))
            self.accuracies_.append(float(probe.score(x_validation, y_validation)))
            self.converged_ = self.accuracies_[-1] <= majority_rate + self.tolerance
            if self.converged_ or iteration == self.max_iterations:
                break
            directions = scipy.linalg.orth((probe.coef_ - probe.coef_ @ basis.T @ basis).T, rcond=1e-6).T
            basis = np.concatenate([basis, directions])
            x_train, x_validation = (x - x @ directions.T @ directions for x in (x_train, x_validation))
        return basis, basis


class SpanEraser(Eraser):
    """An eraser that takes no labels, and attenuates the directions that its rows span, such as a set of gradients.

    Args:
        softness: A direction with a fraction s of the rows' squared norm is scaled by softness / (s + softness).
    """

    centre = False

    def __init__(self, softness: float = 0.01) -> None:
        self.softness = softness

    def _compute_factors(self, h: Array, y: ArrayLike | None) -> tuple[Array, Array]:
        check_scalar(self.softness, "softness", (int, float, np.number), min_val=0, include_boundaries="neither")
        if not h.any():
            raise ValueError(f"X must have a non-zero row, got {len(h)} rows that are all zero.")
        _, singular_values, directions = np.linalg.svd(h / np.linalg.norm(h), full_matrices=False)
        attenuation = singular_values**2 / (singular_values**2 + self.softness)
        return directions, attenuation[:, None] * directions


class RandomEraser(Eraser):
    """An eraser that projects out random directions, as a control for another eraser of the same rank.

    Args:
        rank: The number of directions, from 0 to d.
        centre: Whether to preserve the mean.
        seed: Seeds the directions.
    """

    def __init__(self, rank: int = 1, *, centre: bool = True, seed: int = 0) -> None:
        self.rank, self.centre, self.seed = rank, centre, seed

    def _compute_factors(self, h: Array, y: ArrayLike | None) -> tuple[Array, Array]:
        check_scalar(self.rank, "rank", (int, np.integer), min_val=0, max_val=h.shape[1])
        basis, _ = np.linalg.qr(np.random.default_rng(self.seed).normal(size=(h.shape[1], self.rank)))  # [d, rank]
        return basis.T, basis.T


def _compute_mean_differences(h: Array, classes: NDArray[np.intp]) -> Array:
    """Return each class's mean minus that of class 0, [classes − 1, d]."""
    means = np.stack([h[classes == index].mean(0) for index in range(classes.max() + 1)])
    return means[1:] - means[0]


@functools.lru_cache(maxsize=1)  # shuffled-label controls fit the same rows repeatedly
def _decompose_covariance(covariance: bytes, width: int) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of a float64 matrix [width, width], which is hashable as bytes."""
    return np.linalg.eigh(np.frombuffer(covariance).reshape(width, width))


def _solve_leace(
    eigenvalues: Array, eigenvectors: Array, mean_differences: Array, shrinkage: float
) -> tuple[Array, Array]:
    """Return the readers and writers that project out `mean_differences` after whitening by the shrunk covariance."""
    variances = (1 - shrinkage) * eigenvalues + shrinkage * eigenvalues.mean()
    is_nonzero = variances > 1e-12 * variances.max()
    scales, axes = np.sqrt(variances[is_nonzero]), eigenvectors[:, is_nonzero]  # [k], [d, k]
    _, singular_values, directions = np.linalg.svd(mean_differences @ axes / scales, full_matrices=False)
    basis = directions[singular_values > 1e-8]  # [rank, k], in whitened coordinates
    return basis / scales @ axes.T, basis * scales @ axes.T
