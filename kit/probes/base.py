"""Serialisation and input conversion that the estimators share."""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from kit import store

type Array = NDArray[np.float64]
_FORMAT = 1


class Estimator(BaseEstimator):
    """A scikit-learn estimator that saves its constructor arguments and fitted arrays as one safetensors file."""

    _fitted_attributes: ClassVar[tuple[str, ...]]  # the arrays to serialise, which must include `mean_` [d]
    _label_attributes: ClassVar[tuple[str, ...]] = ()  # arrays that may hold strings, and so are stored in the config

    def save(self, path: store.PathLike) -> None:
        """Write the fitted estimator to a file.

        Args:
            path: The safetensors file, which is replaced if it exists.
        """
        check_is_fitted(self, self._fitted_attributes)
        tensors = {name: getattr(self, name) for name in self._fitted_attributes}
        labels = {name: getattr(self, name).tolist() for name in self._label_attributes}
        store.save_tensors(path, type(self).__name__, _FORMAT, self.get_params() | labels, tensors)

    @classmethod
    def load(cls, path: store.PathLike) -> Self:
        """Read an estimator of this class from a file.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted estimator.
        """
        config, tensors = store.load_tensors(path, cls.__name__, _FORMAT)
        labels = {name: np.array(config.pop(name)) for name in cls._label_attributes}
        arrays = {name: tensors[name].numpy() for name in cls._fitted_attributes}
        estimator = cls(**config)
        estimator.__dict__.update(labels | arrays, n_features_in_=len(arrays["mean_"]))
        return estimator


def to_numpy[T](values: T) -> T | Array:
    """Convert a torch tensor on any device to an array, with floats as float64. Return other inputs unchanged."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def check_labels_present(y: ArrayLike | None) -> None:
    """Raise `ValueError` if a label is None or NaN. Among strings, NumPy would turn NaN into the class "nan"."""
    labels = np.asarray(to_numpy(y), dtype=object).ravel()
    if missing_count := sum(label is None or label != label for label in labels):
        raise ValueError(f"y has {missing_count} missing labels (None or NaN).")
