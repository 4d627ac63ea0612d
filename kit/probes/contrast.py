"""Contrastive measures for a linear classifier with logits z = Wh + b (Jacovi et al., 2021).

The *fact* is the class to explain, by default the predicted one, and a *foil* is any other class.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_softmax

from kit.probes.base import Array, to_numpy

_MAX_BLOCK_ELEMENTS = 2**22  # bounds the [rows, foils, classes] array in `Head.power`


class Head:
    """A classifier's final linear layer with named classes, evaluated in float64.

    Args:
        weight: W [classes, d], as an array or a tensor.
        bias: b [classes].
        labels: The name of each class.

    Example:
        >>> head = kit.probes.Head([[1, 0], [0, 1], [0, 0]], [0, 0, 0], ["yes", "no", "maybe"])
        >>> head.project([3, 1], "yes", "no").tolist()
        [1.0, -1.0]
    """

    def __init__(self, weight: ArrayLike, bias: ArrayLike, labels: Sequence[str]) -> None:
        self.weight, self.bias, self.labels = _to_float64(weight), _to_float64(bias), list(labels)

    def index(self, label: str) -> int:
        """Look up a class by name.

        Args:
            label: One of `labels`. Letter case is ignored if no label matches exactly.

        Returns:
            The index of the class.
        """
        exact_matches = [index for index, name in enumerate(self.labels) if name == label]
        matches = exact_matches or [
            index for index, name in enumerate(self.labels) if name.casefold() == str(label).casefold()
        ]
        if len(matches) != 1:
            raise ValueError(f"Unknown label {label!r}; choose from {', '.join(map(repr, self.labels))}.")
        return matches[0]

    def logits(self, h: ArrayLike) -> Array:
        """Apply the layer to representations.

        Args:
            h: Representations [..., d].

        Returns:
            Wh + b [..., classes].
        """
        return _to_float64(h) @ self.weight.T + self.bias

    def direction(self, fact: str, foil: str) -> Array:
        """Compute the only direction of h that affects the choice between two classes.

        Args:
            fact: The label of one class.
            foil: The label of another class.

        Returns:
            u = W[fact] − W[foil], of shape [d].
        """
        if self.index(fact) == self.index(foil):
            raise ValueError(f"fact and foil are both {fact!r}; a contrast needs two classes.")
        u = self.weight[self.index(fact)] - self.weight[self.index(foil)]
        if not u.any():
            raise ValueError(f"fact={fact!r} and foil={foil!r} have the same weights; is the head trained?")
        return u

    def project(self, h: ArrayLike, fact: str, foil: str) -> Array:
        """Project representations onto the contrastive direction u, which preserves the odds of fact to foil.

        Args:
            h: Representations [..., d].
            fact: The label of one class.
            foil: The label of another class.

        Returns:
            C(h) = u uᵀh / uᵀu, of shape [..., d].
        """
        u = self.direction(fact, foil)
        return (_to_float64(h) @ u)[..., None] * u / (u @ u)

    def projector(self, fact: str, foil: str) -> Array:
        """Build the matrix of the contrastive projection.

        Args:
            fact: The label of one class.
            foil: The label of another class.

        Returns:
            u uᵀ / uᵀu, of shape [d, d].
        """
        return self.project(np.eye(self.weight.shape[1]), fact, foil)

    def power(self, h: ArrayLike) -> Array:
        """Measure how far the contrastive projection for each foil changes the predicted distribution.

        Args:
            h: Representations [n, d].

        Returns:
            The symmetric KL divergence [n, classes] between the predictions from h and from C(h), in nats. The column
            of a row's fact is NaN.
        """
        logits = self.logits(h)  # [n, classes]
        facts = logits.argmax(1)
        # The projected logits are (uᵀh / uᵀu) Wu + b, and Wu is a difference of two rows of W Wᵀ.
        gram = self.weight @ self.weight.T  # [classes, classes]
        divergences = np.full(logits.shape, np.nan)
        for fact in np.unique(facts):
            foils = np.delete(np.arange(len(gram)), fact)
            squared_norms = np.square([self.direction(self.labels[fact], self.labels[foil]) for foil in foils]).sum(1)
            fact_rows = np.flatnonzero(facts == fact)
            for rows in np.array_split(fact_rows, 1 + len(fact_rows) * gram.size // _MAX_BLOCK_ELEMENTS):
                scores = logits[rows] - self.bias  # Wh [rows, classes]
                coefficients = (scores[:, [fact]] - scores[:, foils]) / squared_norms  # [rows, foils]
                projected = coefficients[..., None] * (gram[fact] - gram[foils]) + self.bias  # [rows, foils, classes]
                divergences[np.ix_(rows, foils)] = compute_divergence(logits[rows, None], projected)
        return divergences


def behaviour(before: ArrayLike, after: ArrayLike, facts: ArrayLike | None = None) -> tuple[Array, Array]:
    """Measure the effect of an intervention on the choice between the fact and each foil.

    δ is the decrease in p(fact) / (p(fact) + p(foil)), so it is positive if the removed information favoured the fact.
    It saturates on confident predictions, whereas the margin z[fact] − z[foil] does not.

    Args:
        before: Logits [n, classes] without the intervention.
        after: Logits [n, classes] with the intervention.
        facts: The fact's class index, for all rows or for each row [n]. None selects each row's largest of `before`.

    Returns:
        δ and the decrease in the margin, each [n, classes]. The column of a row's fact is NaN.

    Example:
        >>> delta, margin = kit.probes.behaviour([[2.0, 0.0]], [[0.0, 0.0]])
        >>> delta.round(2).tolist(), margin.tolist()
        ([[nan, 0.38]], [[nan, 2.0]])
    """
    before, after = np.broadcast_arrays(_to_float64(before), _to_float64(after))
    fact_cells = np.arange(len(before)), before.argmax(1) if facts is None else np.asarray(facts)
    margin_before, margin_after = (logits[fact_cells][:, None] - logits for logits in (before, after))
    margin_before[fact_cells] = np.nan
    # Subtracting the probabilities of the less likely class avoids the cancellation of two values close to 1.
    sign = np.where(margin_before < 0, -1, 1)
    return sign * (expit(-sign * margin_after) - expit(-sign * margin_before)), margin_before - margin_after


def compute_divergence(p_logits: Array, q_logits: Array) -> Array:
    """Return KL(p‖q) + KL(q‖p) in nats, reducing the last axis of the logits."""
    log_p, log_q = log_softmax(p_logits, axis=-1), log_softmax(q_logits, axis=-1)
    return ((np.exp(log_p) - np.exp(log_q)) * (log_p - log_q)).sum(-1)


def _to_float64(values: ArrayLike) -> Array:
    return np.asarray(to_numpy(values), dtype=np.float64)
