"""Estimators that are fitted on plain tensors, independently of any model."""

from kit.probes.classification import Logistic, MeanDifference
from kit.probes.codebook import Codebook
from kit.probes.contrast import Head, behaviour
from kit.probes.erasers import INLP, LEACE, Eraser, RandomEraser, SpanEraser
from kit.probes.regression import PCA, PLS, Curve

__all__ = [
    "INLP",
    "LEACE",
    "PCA",
    "PLS",
    "Codebook",
    "Curve",
    "Eraser",
    "Head",
    "Logistic",
    "MeanDifference",
    "RandomEraser",
    "SpanEraser",
    "behaviour",
]
