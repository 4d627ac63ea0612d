"""Run a model: read its activations, edit them, score options, generate text and take gradients."""

from kit.hooks.base import HookedModel
from kit.hooks.classifier import Classifier, LinearClassifier, NextToken
from kit.hooks.edits import Add, Apply, Edit, ProjectOut, Replace, TokenMetadata, load_edit
from kit.hooks.generation import Generation, SamplingParams
from kit.hooks.language_model import LanguageModel
from kit.hooks.loading import load
from kit.hooks.patching import compute_patching_effects
from kit.hooks.plain import apply_edits
from kit.hooks.positions import Span
from kit.hooks.tokens import RowError

__all__ = [
    "Add",
    "Apply",
    "Classifier",
    "Edit",
    "Generation",
    "HookedModel",
    "LanguageModel",
    "LinearClassifier",
    "NextToken",
    "ProjectOut",
    "Replace",
    "RowError",
    "SamplingParams",
    "Span",
    "TokenMetadata",
    "apply_edits",
    "compute_patching_effects",
    "load",
    "load_edit",
]
