"""Find a model's sites and exact optimisations by comparing the engine with plain transformers on a few tokens."""

import inspect
import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import Context
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.hooks.batching import BatchPacker
from kit.hooks.capabilities import ModelCapabilities, get_max_batched_length, get_max_tree_width
from kit.hooks.edits import Edit, TokenMetadata
from kit.hooks.generation import Generation, GenerationState, SamplingParams
from kit.hooks.plan import Plan
from kit.hooks.reference import Reference, choose_token_ids, compute_error, record_reference
from kit.hooks.scheduler import Scheduler
from kit.hooks.scope import Scope
from kit.hooks.sites import SiteRegistry, is_classifier
from kit.hooks.speculation import is_cost_model_valid
from kit.hooks.tokens import EncodedPrompt, Tokenizer
from kit.hooks.user_hooks import has_user_hooks, suspend_user_hooks

_PREFIX_COUNT = 3  # prefixes of the reference sequence whose logits are compared
_DECOY_LENGTH = 6  # tokens of another sequence, which lie between those of the prefixes in a tree, and pad them
_MIN_SPECULATION_WIDTH = 64  # under a narrower attention window, drafts would hardly ever be used
_EARLY_SITE = "blocks.0.hook_resid_post"

_lock = threading.RLock()


class SelfCheck:
    """Runs each check when a call first needs it, and again after the model's modules or config have changed."""

    def __init__(self, model: PreTrainedModel, hook_points: Mapping[str, nn.Module]) -> None:
        self.model, self.hook_points, self.config = model, hook_points, model.config.get_text_config()
        self._modules: list[nn.Module] = []
        self._settings = ""
        self._results: tuple[Reference, SiteRegistry] | None = None
        self._capabilities: dict[bool, ModelCapabilities] = {}  # by whether they cover cached decoding
        self._discard_stale_results()

    def get_sites(self) -> SiteRegistry:
        """Return the sites that are what their names say."""
        return self._get_results()[1]

    def get_capabilities(self, tokenizer: Tokenizer, *, decoding: bool) -> ModelCapabilities:
        """Return the optimisations that are exact for a call now. They include a KV cache only with `decoding`."""
        with _lock:
            self._discard_stale_results()
            if is_classifier(type(self.model).__name__):
                return ModelCapabilities()
            if decoding not in self._capabilities:
                found = self._find_capabilities(tokenizer, decoding)
                self._capabilities.setdefault(False, replace(found, cache_widths=(), pads_cache=False))
                self._capabilities[decoding] = self._add_speculation(found, tokenizer)
            found = self._capabilities[decoding]
            if not has_user_hooks(self._modules):
                return found
        layout = (
            "causal",
            "selects_logits",
            "pads_rows",
            "max_tree_width",
            "skips_tokens",
            "pads_cache",
            "verifies_drafts",
        )
        return replace(found, **{name: getattr(ModelCapabilities, name) for name in layout})

    def _discard_stale_results(self) -> None:
        modules = [*self.model.modules(), *self.hook_points.values()]
        settings = repr(vars(self.config) | {"pad_token_id": None})  # a classifier's calls set it temporarily
        if modules != self._modules or settings != self._settings:
            self._modules, self._settings, self._results, self._capabilities = modules, settings, None, {}

    def _get_results(self) -> tuple[Reference, SiteRegistry]:
        with _lock:
            if self._results is None:
                self._discard_stale_results()
                self._results = Context().run(self._record_results)  # in which no caller's edits are active
            return self._results

    def _record_results(self, use_cache: bool = True, suspend_hooks: bool = True) -> tuple[Reference, SiteRegistry]:
        if self.model.config.is_encoder_decoder:  # it has no sites
            return Reference([], torch.empty(0), []), SiteRegistry(self.model, {}, {}, 0)
        try:
            with self._isolate_model(suspend_hooks) as scope:
                reference, calls = record_reference(scope, self.model, set(self._modules), use_cache=use_cache)
        except Exception as error:  # the model's own cache may be broken, or the model may need the user's hooks
            if isinstance(error, torch.OutOfMemoryError) or not suspend_hooks:
                raise
            return self._record_results(use_cache=False, suspend_hooks=use_cache)
        sites = SiteRegistry(self.model, self.hook_points, calls, len(reference.token_ids))
        if (site := sites.named.get(_EARLY_SITE)) and (output := calls[site.module][0].output) is not None:
            reference.early_activations[site.name] = output.cpu()
        return reference, sites

    def _find_capabilities(self, tokenizer: Tokenizer, decoding: bool) -> ModelCapabilities:
        """Try every optimisation at once, which takes one pass. If that disagrees, enable them one at a time."""
        found = ModelCapabilities(causal=True, max_batched_length=get_max_batched_length(self.config))
        candidates = self._list_candidates(decoding)
        if self._compute_error(everything := replace(found, **candidates), tokenizer) <= 1:
            return everything
        self._results = None  # the weights may have been trained since the reference was recorded
        if not (error := self._compute_error(found, tokenizer)) <= 1:
            return ModelCapabilities(bidirectional=error > 1)
        for name, value in candidates.items():
            candidate = replace(found, **{name: value})
            prerequisites = {
                "max_tree_width": found.pads_rows and found.takes_position_ids,
                "pads_cache": found.pads_rows and found.cache_widths,
            }
            if prerequisites.get(name, True) and self._compute_error(candidate, tokenizer) <= 1:
                found = candidate
        return found

    def _add_speculation(self, verified: ModelCapabilities, tokenizer: Tokenizer) -> ModelCapabilities:
        """Check speculative decoding in a pass of its own, since it replaces the decode step that `verified` covers."""
        is_eligible = verified.pads_cache and verified.max_tree_width >= _MIN_SPECULATION_WIDTH
        if not (is_eligible and self.config._attn_implementation == "sdpa" and is_cost_model_valid(self.model)):
            return verified
        candidate = replace(verified, verifies_drafts=True)
        return candidate if self._compute_error(candidate, tokenizer) <= 1 else verified

    def _list_candidates(self, decoding: bool) -> dict[str, Any]:
        """Return the fields of `ModelCapabilities` that are worth trying, each after those that it depends on."""
        reference, _ = self._get_results()
        forwards = (type(module).forward for module in (self.model, self.model.get_decoder()))
        takes_position_ids = any("position_ids" in inspect.signature(forward).parameters for forward in forwards)
        candidates: dict[str, Any] = {"selects_logits": True, "pads_rows": True}
        candidates["takes_position_ids"] = takes_position_ids
        if reference.cache_widths:  # any other state carries information between tokens, whatever the mask
            width = get_max_tree_width(self.config)
            applies_mask = self.config._attn_implementation in ("sdpa", "eager")
            if takes_position_ids and applies_mask and width >= len(reference.token_ids):
                candidates["max_tree_width"] = width
            candidates["skips_tokens"] = True
            if decoding:
                candidates |= {"cache_widths": tuple(reference.cache_widths), "pads_cache": True}
        return candidates

    def _compute_error(self, capabilities: ModelCapabilities, tokenizer: Tokenizer) -> float:
        """Return the engine's error on prefixes of the reference, in units of the tolerance, or NaN if it raises."""
        reference, sites = self._get_results()
        ids = reference.token_ids
        decoy_length = min(_DECOY_LENGTH, max(1, get_max_tree_width(self.config) - len(ids) + 1))
        # Its second id is below the reference's, so it comes first in a tree and displaces the tokens being compared.
        decoy = [ids[0], *choose_token_ids(self.config, _DECOY_LENGTH)[:decoy_length]]
        prompts = [EncodedPrompt("", row) for row in (decoy, *(ids[:end] for end in range(-_PREFIX_COUNT, 0)))]
        step_count = 2 if capabilities.cache_widths else 1
        errors: list[float] = []
        compared = {} if capabilities.verifies_drafts else reference.early_activations  # their edits rule drafts out
        edits = [_Comparison(name, values, errors) for name, values in compared.items()]
        plan = Plan(prompts, edits, sites, tokenizer, max_continuation_length=step_count, capabilities=capabilities)
        plan.upstream_modules = plan.tokenwise_modules = []  # for so few tokens, `_reverse_tokens` stands in
        state = _ForcedState(plan, ids, step_count)
        try:
            with self._isolate_model() as scope:
                for module in sites.get_upstream_modules([]) if capabilities.skips_tokens else ():
                    _reverse_tokens(scope, module)
                packer = BatchPacker(sys.maxsize, capabilities, d_model=sys.maxsize)
                Scheduler(self.model, state, packer, max_cache_tokens=sys.maxsize).run()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return math.nan
        for start, logits in enumerate(zip(*state.logits[1:], strict=True), len(ids) - _PREFIX_COUNT - 1):  # by step
            errors.append(compute_error(torch.stack(logits), reference.logits[:, start : start + _PREFIX_COUNT]))
        return float(torch.tensor(errors).max())  # unlike the built-in, this propagates NaN

    @contextmanager
    def _isolate_model(self, suspend_hooks: bool = True) -> Iterator[Scope]:
        """Run without gradients, dropout or the user's hooks, and restore the global random generators afterwards."""
        devices = [self.model.device] if self.model.device.type == "cuda" else []
        with closing(Scope()) as scope, scope, torch.no_grad(), torch.random.fork_rng(devices):
            scope.disable_dropout(self.model)
            suspend_user_hooks(scope, self._modules if suspend_hooks else ())
            yield scope


class _Comparison(Edit):
    """Changes nothing, and appends each pass's error against `reference` [2, tokens, d] to `errors`."""

    deterministic = True

    def __init__(self, site: str, reference: Tensor, errors: list[float]) -> None:
        super().__init__(site)
        self.reference, self.errors = reference, errors

    def apply(self, x: Tensor, value: object, tokens: TokenMetadata) -> Tensor:
        rows, positions = tokens.rows.cpu(), tokens.positions.cpu()
        if (is_compared := (rows > 0) & (positions > 0)).any():  # neither the decoy nor the token shared with it
            self.errors.append(compute_error(x.cpu()[is_compared], self.reference[:, positions[is_compared]]))
        return x


class _ForcedState(GenerationState):
    """Records the logits, and continues each row with the reference's tokens. Row 0 finishes first."""

    def __init__(self, plan: Plan, token_ids: list[int], step_count: int) -> None:
        self.plan, self.token_ids, self.params = plan, token_ids, SamplingParams(step_count)
        self.sequences, self.results = [list(ids) for ids in plan.sequences], {}
        self.logits: list[list[Tensor]] = [[] for _ in self.sequences]  # by row, then step

    def append_next_tokens(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        for row, row_logits in zip(rows, logits, strict=True):
            self.logits[row].append(row_logits)
            self.sequences[row].append(self.token_ids[len(self.sequences[row]) % len(self.token_ids)])
            if row == 0 or self.count_new_tokens(row) == self.params.max_new_tokens:
                self.results[row] = Generation("", [], "length", self.params)
        return torch.tensor([self.sequences[row][-1] for row in rows])


def _reverse_tokens(scope: Scope, module: nn.Module) -> None:
    """Feed a module all tokens as one row in reverse order, which changes nothing if it acts token by token."""
    shapes: list[torch.Size] = []

    def reverse_input(module: nn.Module, args: tuple[Any, ...], kwargs: object) -> object:
        shapes.append(args[0].shape[:2])
        return (args[0].flatten(0, 1).flip(0)[None], *args[1:]), kwargs

    def restore_output(module: nn.Module, args: object, output: Any) -> object:
        restored = (output[0] if isinstance(output, tuple) else output)[0].flip(0).unflatten(0, shapes.pop())
        return (restored, *output[1:]) if isinstance(output, tuple) else restored

    scope.register_thread_hook(module, reverse_input, is_input=True)
    scope.register_thread_hook(module, restore_output, is_input=False)
