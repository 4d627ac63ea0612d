"""`HookedModel`: the sites, edits and `read` that language models and classifiers have in common."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kit.hooks.adapters import check_adapter_configs
from kit.hooks.backend import Backend
from kit.hooks.batching import Batch
from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.edits import Edits, Sites, list_edits
from kit.hooks.fingerprint import compute_fingerprint
from kit.hooks.plan import Indices, Plan
from kit.hooks.positions import At, resolve_positions
from kit.hooks.runner import Runner, use_inference_mode
from kit.hooks.tokens import EncodedPrompt, Prompt, Prompts, RowError, Texts, Tokenizer, decode_ids
from kit.progress import create_progress_bar

if TYPE_CHECKING:
    import pandas as pd

type Pool = Literal["mean", "concat"] | None

_POOLING_FUNCTIONS = {  # each takes one row's activations [tokens, ...]
    None: lambda activations: activations[0],
    "mean": lambda activations: activations.mean(0),
    "concat": lambda activations: torch.cat(activations.unbind(), dim=-1),
    "none": lambda activations: activations,
}


class HookedModel(ABC):
    """The base of `LanguageModel` and `Classifier`. Results are in input order, and do not depend on batching.

    A subclass that wraps a loaded model `lm` calls `super().__init__(lm.backend, lm.batch_tokens, edits)`, where
    `edits` usually starts with `lm.edits`. That shares the weights, and runs no forward pass.

    Args:
        backend: The transformers model with its tokenizer and sites.
        batch_tokens: The maximum number of tokens in one forward pass.
        edits: The standing edits, which every call applies before its own.

    Attributes:
        context_length: The maximum length of a sequence, or None if the model has no limit.
    """

    def __init__(self, backend: Backend, batch_tokens: int, edits: Edits = ()) -> None:
        self.backend, self.batch_tokens, self.edits = backend, batch_tokens, tuple(list_edits(edits))
        position_count = getattr(backend.config, "max_position_embeddings", None) or 0  # XLNet has -1
        self.context_length: int | None = position_count if position_count > 0 else None
        self._check_edited_sites()

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model. It can be modified in place, but not replaced."""
        return self.backend.model

    @model.setter
    def model(self, model: PreTrainedModel) -> None:
        if model is not self.model:
            raise AttributeError("`model` cannot be replaced; use kit.load(new_model, tokenizer=lm.tokenizer).")

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer. Assigning one affects this model, and the copies and edited models made from it later."""
        return self.backend.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        self.backend = copy.copy(self.backend)  # other models may share it
        self.backend.tokenizer = tokenizer

    @property
    def capabilities(self) -> ModelCapabilities:
        """The optimisations that are exact for the model."""
        return self.backend.get_capabilities(decoding=True)

    @property
    def sites(self) -> list[str]:
        """The names of the model's sites, in execution order. Any dotted module path is a site too."""
        return list(self.backend.sites.named)

    def with_edits(self, edits: Edits) -> Self:
        """Return a model that shares these weights and applies edits on every call, before the call's own.

        Args:
            edits: One edit or several, to follow this model's standing edits.
        """
        edited = copy.copy(self)
        edited.edits = (*self.edits, *list_edits(edits))
        edited._check_edited_sites()
        return edited

    def fingerprint(self) -> str | None:
        """Return a cache key that changes with the weights, the settings, the tokenizer and the libraries.

        It is None if the model has standing edits, or hooks or modules of your own, since no key covers those.
        """
        return None if self.edits else compute_fingerprint(self.model, self.tokenizer)

    def positions(self, prompts: Prompts | Texts, at: At) -> list[list[int]]:
        """Return the token positions that a selector resolves to, as a list for each prompt.

        Args:
            prompts: The inputs, as in `read`.
            at: An index, a slice, a substring or a `Span`; or a list with an entry for each prompt.
        """
        return resolve_positions(at, self._encode_inputs(prompts), self.tokenizer)

    def tokens(self, prompt: Prompt | tuple[str, str], at: At = None) -> "pd.DataFrame":
        """Show how one prompt is tokenised.

        Args:
            prompt: One input, as in `read`.
            at: The positions to mark, if any.

        Returns:
            A table indexed by `position`, with the columns `token`, `id` and, if `at` is given, `selected`.
        """
        import pandas as pd

        [encoded] = self._encode_inputs([prompt])
        [selected] = resolve_positions([at], [encoded], self.tokenizer)
        texts = [decode_ids(self.tokenizer, [token_id]) for token_id in encoded.ids]
        table = pd.DataFrame({"token": texts, "id": encoded.ids}).rename_axis("position")
        return table if at is None else table.assign(selected=table.index.isin(selected))

    @overload
    def read(  # type: ignore[overload-overlap]  # a str is also a Sequence[str]
        self, prompts: Prompts | Texts, site: str, at: At = ..., *, pool: Pool = ..., edits: Edits = ...
    ) -> Tensor: ...
    @overload
    def read(  # type: ignore[overload-overlap]
        self, prompts: Prompts | Texts, site: str, at: At = ..., *, pool: Literal["none"], edits: Edits = ...
    ) -> list[Tensor]: ...
    @overload
    def read(
        self, prompts: Prompts | Texts, site: Sequence[str], at: At = ..., *, pool: Pool = ..., edits: Edits = ...
    ) -> dict[str, Tensor]: ...
    @overload
    def read(
        self, prompts: Prompts | Texts, site: Sequence[str], at: At = ..., *, pool: Literal["none"], edits: Edits = ...
    ) -> dict[str, list[Tensor]]: ...
    def read(
        self,
        prompts: Prompts | Texts,
        site: Sites,
        at: At = None,
        *,
        pool: Pool | Literal["none"] = None,
        edits: Edits = (),
    ) -> object:
        """Return the activations at one or more sites, after all edits.

        Args:
            prompts: For a language model, texts, chats or lists of token ids. For a classifier, texts or pairs.
            site: A site's name, or several names to read in one pass.
            at: The positions to read. A language model's default is the last token; a classifier has no default.
            pool: How to combine several tokens of a row: "mean", "concat", or "none" to keep them apart.
            edits: Edits for this call.

        Returns:
            A float32 tensor [n, d] on the CPU, or [n, heads, d_head] at `hook_q`, `hook_k`, `hook_v` and `hook_z`. At
            `hook_pattern` it is [n, heads, keys], with a key for each position of the longest prompt. With
            `pool="none"`, a list with a [tokens, ...] tensor for each row. Several sites give a dict of those by name.

        Example:
            >>> lm.read(["The Louvre", "The Colosseum"], "blocks.8.hook_resid_post").shape
            torch.Size([2, 576])
        """
        if at is None and self.backend.is_classifier:
            raise ValueError("A classifier's `read` needs `at`, such as 0 for an encoder's first token, or -1.")
        plan = self._create_plan(self._encode_inputs(prompts), edits)
        sites = [self.backend.sites[name] for name in dict.fromkeys([site] if isinstance(site, str) else site)]
        positions = resolve_positions(-1 if at is None else at, plan.prompts, self.tokenizer)
        _check_pooling(pool, positions)
        prefix_keys, final_modules = plan.compute_prefix_keys(), []
        if plan.capabilities.skips_tokens:
            final_modules = self.backend.sites.get_final_modules(sites, plan.edited_sites)
        for row, keys in prefix_keys.items():
            if plan.capabilities.causal and len(keys) <= plan.capabilities.max_batched_length:
                prefix_keys[row] = keys[: max(positions[row]) + 1]

        pooled: dict[str, dict[int, Tensor]] = {read_site.name: {} for read_site in sites}  # by site, then row
        key_count = max(map(len, plan.sequences))
        with use_inference_mode(self.model), create_progress_bar("Reading", len(positions)) as progress_bar:
            for batch in self._build_batches(plan, prefix_keys):
                slots = [path[positions[row]] for row, path in batch.slots.items()]
                by_site = self._create_runner(plan).read_activations(batch, sites, np.concatenate(slots), final_modules)
                for read_site in sites:
                    by_row = by_site[read_site.name].split(list(map(len, slots)))
                    if read_site.is_pattern:
                        by_row = tuple(map(partial(_select_keys, key_count), by_row, batch.slots.values()))
                    pooled[read_site.name].update(zip(batch.slots, map(_POOLING_FUNCTIONS[pool], by_row), strict=True))
                progress_bar.update(len(slots))
        results = {}
        for name in list(pooled):  # one site at a time, to bound peak memory
            rows = [activations for _, activations in sorted(pooled.pop(name).items())]
            results[name] = rows if pool == "none" else torch.stack(rows)
        return results[site] if isinstance(site, str) else results

    @abstractmethod
    def _encode_inputs(self, inputs: Any) -> list[EncodedPrompt]:
        """Validate and tokenise the rows of a call."""

    @abstractmethod
    def _build_batches(self, plan: Plan, prefix_keys: dict[int, list[int]]) -> Iterator[Batch]:
        """Batch the plan's sequences. Tokens with equal `prefix_keys` may be computed once."""

    def _create_runner(self, plan: Plan) -> Runner:
        return Runner(self.model, plan)

    def _create_plan(
        self, prompts: Sequence[EncodedPrompt], edits: Edits, *, decoding: bool = False, **layout: Any
    ) -> Plan:
        """Validate a call and resolve its edits. Every call that runs the model starts here."""
        self.backend.record_provenance()
        check_adapter_configs(self.model)  # one can be added in place at any time
        all_edits = [*self.edits, *list_edits(edits)]
        capabilities = self.backend.get_capabilities(decoding=decoding)
        plan = Plan(prompts, all_edits, self.backend.sites, self.tokenizer, capabilities=capabilities, **layout)
        vocabulary_size = getattr(self.backend.config, "vocab_size", math.inf)
        for row, ids in zip(plan.prompt_indices, plan.sequences, strict=True):
            self._check_context_length(row, len(ids))
            if min(ids) < 0 or max(ids) >= vocabulary_size:
                reason = f"the prompt has a token id outside the model's 0 to {vocabulary_size - 1}"
                raise RowError(row, f"{reason}; is it the right tokenizer?")
        return plan

    def _check_context_length(self, row: int, length: int, new_token_count: int = 0) -> None:
        if self.context_length and length + new_token_count > self.context_length:
            size = f"{length + new_token_count} tokens" + (
                f" with {new_token_count} new ones" if new_token_count else ""
            )
            raise RowError(row, f"the prompt has {size}, past the model's context length of {self.context_length}.")

    def _check_edited_sites(self) -> None:
        for name in (name for edit in self.edits for name in edit.sites):
            self.backend.sites.get_editable_site(name)  # an unknown site raises here, and not at first use


def _select_keys(key_count: int, pattern: Tensor, slots: Indices) -> Tensor:
    """Reduce a pattern [..., columns] over a row of a batch to one sequence's `slots`, and pad it to `key_count`."""
    return torch.nn.functional.pad(pattern[..., slots % pattern.shape[-1]], (0, key_count - len(slots)))


def _check_pooling(pool: str | None, positions: list[list[int]]) -> None:
    if pool not in _POOLING_FUNCTIONS:
        raise ValueError(f"Unknown pool={pool!r}; choose from mean, concat, none.")
    for row, count in enumerate(map(len, positions)):
        if count == 0:
            raise RowError(row, "`at` selects no token to read.")
        if pool is None and count > 1:
            raise RowError(row, f"`at` selects {count} tokens; say how to pool them: mean, concat or none.")
        if pool == "concat" and count != len(positions[0]):
            raise RowError(row, f"pool='concat' needs {len(positions[0])} tokens like row 0, and `at` selects {count}.")
