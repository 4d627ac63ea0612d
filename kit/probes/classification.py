"""Linear probes that tell classes of activations apart, and give the directions that lead from one to another."""

from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn import linear_model, preprocessing
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data

from kit.probes.base import Array, Estimator, check_labels_present, to_numpy


class _LinearProbe(ClassifierMixin, Estimator):
    """A classifier whose scores are x @ coef_.T + intercept_. Two classes have one score, which favours the second."""

    _fitted_attributes = ("mean_", "coef_", "intercept_", "directions_")
    _label_attributes = ("classes_",)

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the probe in float64.

        Args:
            X: Activations [n, d], as an array or a tensor.
            y: Class labels [n], such as strings, integers or booleans.

        Returns:
            The fitted estimator.
        """
        x, labels = validate_data(self, to_numpy(X), to_numpy(y), dtype=np.float64)
        check_labels_present(y)
        check_classification_targets(labels)
        classes, class_indices = np.unique(labels, return_inverse=True)
        if len(classes) == 1:
            raise ValueError(f"y has one class ({classes[0]}) in all {len(x)} rows, and a probe needs two or more.")
        masks = [class_indices == index for index in range(len(classes))]
        differences = np.stack([x[mask].mean(0) - x[~mask].mean(0) for mask in masks[len(classes) == 2 :]])  # [k, d]
        if np.abs(differences).max() <= 1e-12 * np.abs(x).max():
            raise ValueError("All classes have the same mean in X; read a token at or after the first that differs.")
        self.classes_, self.mean_ = classes, x.mean(0)
        self.coef_, centered_intercept, axes = self._fit_centered(x - self.mean_, class_indices, differences)
        self.intercept_ = centered_intercept - self.coef_ @ self.mean_
        axes = preprocessing.normalize(axes)
        self.directions_ = axes * np.abs((axes * differences).sum(1, keepdims=True))
        return self

    def _fit_centered(self, x: Array, classes: NDArray[np.intp], differences: Array) -> tuple[Array, Array, Array]:
        """Return the coefficients [k, d] and intercepts [k] for the centred x [n, d], and the axes of `directions_`."""
        raise NotImplementedError

    def decision_function(self, X: ArrayLike) -> Array:
        """Score activations.

        Args:
            X: Activations [n, d].

        Returns:
            With two classes, scores [n] that are positive for `classes_[1]`. With more, scores [n, classes].
        """
        check_is_fitted(self, "coef_")
        scores = validate_data(self, to_numpy(X), dtype=np.float64, reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[np.generic]:
        """Classify activations.

        Args:
            X: Activations [n, d].

        Returns:
            Labels [n], from `classes_`.
        """
        class_indices = self._compute_class_scores(X).argmax(1)
        return self.classes_[class_indices]

    def _compute_class_scores(self, X: ArrayLike) -> Array:
        """Return scores [n, classes], also for two classes."""
        scores = self.decision_function(X)
        return np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores


class Logistic(_LinearProbe):
    """Classify activations by logistic regression with an L2 penalty, which is multinomial for more than two classes.

    Args:
        alpha: The weight of half the squared norm of the coefficients, against the log loss summed over rows. It is
            1 / C in scikit-learn's older notation.
        scale: Whether to standardise each column for fitting. Fitted attributes are in activation units either way.

    Attributes:
        classes_: The labels, sorted.
        coef_: [k, d], where k is 1 for two classes and otherwise the number of classes. With `intercept_` [k], it gives
            the logits, x @ coef_.T + intercept_.
        directions_: [k, d], which point along the rows of `coef_`: towards `classes_[1]` for two classes, and otherwise
            towards each class. A row's length is the distance, along it, between the mean of its class and of the rest.

    Example:
        >>> x, y = [[0.0, 1.0], [0.0, 3.0], [4.0, 1.0], [4.0, 3.0]], ["cold", "cold", "warm", "warm"]
        >>> probe = kit.probes.Logistic().fit(x, y)
        >>> probe.predict([[3.0, 2.0]]).tolist(), float(probe.directions_[0, 0].round(2))
        (['warm'], 4.0)
    """

    def __init__(self, alpha: float = 1.0, *, scale: bool = True) -> None:
        self.alpha, self.scale = alpha, scale

    def _fit_centered(self, x: Array, classes: NDArray[np.intp], differences: Array) -> tuple[Array, Array, Array]:
        check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")
        column_scales = preprocessing.StandardScaler().fit(x + self.mean_).scale_ if self.scale else 1.0
        # The row weights set the penalty, whose parameter differs between versions of scikit-learn.
        probe = linear_model.LogisticRegression(tol=1e-6, max_iter=5000)
        probe.fit(x / column_scales, classes, np.full(len(x), 1 / self.alpha))
        coefficients = probe.coef_ / column_scales
        return coefficients, probe.intercept_, coefficients

    def predict_proba(self, X: ArrayLike) -> Array:
        """Estimate the probability of each class.

        Args:
            X: Activations [n, d].

        Returns:
            Probabilities [n, classes], in the order of `classes_`.
        """
        return special.softmax(self._compute_class_scores(X), axis=1)


class MeanDifference(_LinearProbe):
    """Find the differences between class means, which are the usual steering vectors, and classify by the nearest mean.

    Attributes:
        classes_: The labels, sorted.
        directions_: For two classes [1, d], the mean of `classes_[1]` minus that of `classes_[0]`. For more classes
            [classes, d], the mean of each class minus that of all other rows.

    Example:
        >>> x, y = [[0.0, 1.0], [0.0, 3.0], [4.0, 2.0], [4.0, 4.0]], ["cold", "cold", "warm", "warm"]
        >>> kit.probes.MeanDifference().fit(x, y).directions_
        array([[4., 1.]])
    """

    def _fit_centered(self, x: Array, classes: NDArray[np.intp], differences: Array) -> tuple[Array, Array, Array]:
        means = np.stack([x[classes == index].mean(0) for index in range(classes.max() + 1)])
        intercepts = -np.square(means).sum(1) / 2  # −‖x − mean‖² ranks as x·mean − ‖mean‖²/2
        return (differences, np.diff(intercepts), differences) if len(means) == 2 else (means, intercepts, differences)
