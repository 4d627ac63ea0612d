"""What is known about a loaded model, whichever edits are applied to it."""

import copy
from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kit import memory, provenance
from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.self_check import SelfCheck
from kit.hooks.sites import SiteRegistry, is_classifier
from kit.hooks.tokens import Tokenizer


class Backend:
    """A transformers model with its tokenizer, sites and capabilities. Models that differ only in edits share one.

    Args:
        model: A causal language model or a sequence classifier.
        tokenizer: Its tokenizer.
        hook_points: Those of a TransformerBridge around the model, by name.
        source: The checkpoint's name and its details in run.json, if the model was loaded from one.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        hook_points: Mapping[str, torch.nn.Module] | None = None,
        source: tuple[str, dict[str, str]] | None = None,
    ) -> None:
        self.model, self.tokenizer, self.source = model, tokenizer, source
        self.is_classifier = is_classifier(type(model).__name__)
        self._self_check = SelfCheck(model, dict(hook_points or {}))
        self.record_provenance()

    @property
    def config(self) -> PreTrainedConfig:
        """The model's config, or that of its text model if it is multimodal."""
        return self._self_check.config

    @property
    def sites(self) -> SiteRegistry:
        """The model's sites. The first use runs a few tokens through the model."""
        return self._self_check.get_sites()

    def get_capabilities(self, *, decoding: bool) -> ModelCapabilities:
        """Return the optimisations that are exact for a call now. They include a KV cache only with `decoding`."""
        return self._self_check.get_capabilities(self.tokenizer, decoding=decoding)

    def record_provenance(self) -> None:
        """Report the checkpoint as an input of every active `Run`."""
        if self.source:
            provenance.record_input("models", *self.source)

    def copy(self, *, share_weights: bool = False) -> "Backend":
        """Return a backend with a deep copy of the model. With `share_weights`, its weights are frozen views."""
        if self._self_check.hook_points:
            raise ValueError("A TransformerBridge cannot be copied; load the model by name to train it.")
        weights = list(self.model.parameters())
        if not share_weights:
            size = sum(weight.nbytes for weight in weights if weight.is_cpu)
            memory.check_available_memory(size, "A copy of the model", memory.TRAINING_ADVICE)
        views = {id(weight): copy.copy(weight).requires_grad_(False) for weight in weights if share_weights}
        copied = copy.copy(self)
        copied.model, copied._self_check = copy.deepcopy((self.model, self._self_check), memo=views)
        copied.record_provenance()
        return copied
