"""Apply edits to a plain transformers model, whose own code does the batching, caching and decoding.

A hook on such a model cannot tell a token's row or position, so it takes only edits that treat all tokens alike.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor, nn

from kit.hooks.batching import build_padded_batch
from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.editing import Editor
from kit.hooks.edits import Apply, Edit, Edits, list_edits
from kit.hooks.loading import unwrap_model
from kit.hooks.plan import Plan
from kit.hooks.runner import Runner, _active_runner, use_inference_mode
from kit.hooks.self_check import SelfCheck
from kit.hooks.sites import Site, SiteRegistry
from kit.hooks.tokens import EncodedPrompt

_FULL_SLICES = (slice(None), slice(0, None))
_ADVICE = "For an edit by row or by position, use kit.load(model).with_edits(edits)."


@contextmanager
def apply_edits(model: nn.Module, edits: Edits) -> Iterator[None]:
    """Apply edits to every call of a plain transformers model, in any thread, for the length of a `with` block.

    Args:
        model: A causal language model or a sequence classifier, from transformers or peft. Its mode is unchanged.
        edits: One edit or several, each without `at`, and with one value and one choice of heads for all rows.

    Example:
        >>> import torch
        >>> with kit.hooks.apply_edits(lm.model, kit.hooks.Replace("unembed.hook_in", 0)):
        ...     logits = lm.model(torch.tensor([[1, 2, 3]])).logits
        >>> bool(logits.any())
        False
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, such as pipeline.model, got {type(model).__name__}.")
    model, edits = unwrap_model(model), list_edits(edits)
    registry = SelfCheck(model, {}).get_sites()
    for edit in edits:
        _check_uniform(edit, registry)
    runner = _PlainRunner(model, _create_plan(edits, registry))
    if module_paths := [site for site in runner.plan.edited_sites if site.is_module_path]:
        plan = _create_plan([], registry)
        with use_inference_mode(model):  # this raises for a module that never runs, or has no activation per token
            Runner(model, plan).read_activations(build_padded_batch(plan, [0]), module_paths, np.arange(1), [])
    with closing(runner), runner:
        yield


class _PlainRunner(Runner):
    """Attaches the engine's hooks so that they act on every forward pass, whoever starts it."""

    def __enter__(self) -> Self:
        # A backward pass after the `with` block would recompute a checkpointed block without its edits.
        for block in self._list_edited_blocks():
            if block.gradient_checkpointing:
                self.override_attribute(block, "gradient_checkpointing", False)
        for resolved in self.plan.edits:
            for site in resolved.sites:
                self.attach_hook(site, partial(self._edit_all_tokens, resolved.edit, site), required=False)
        return self

    def register_hook(self, module: nn.Module, hook: Callable[..., object], **options: bool) -> None:
        def run_hook(*args: object) -> object:
            context = copy_context()
            context.run(_active_runner.set, self)
            return context.run(hook, *args)

        super().register_hook(module, run_hook, **options)

    def _edit_all_tokens(self, edit: Edit, site: Site, activations: Tensor) -> Tensor:
        slot_count = activations.shape[: 1 if activations.ndim == 2 else 2].numel()
        by_slot = activations.reshape((slot_count, site.head_count, -1) if site.head_count else (slot_count, -1))
        # The edit is resolved again, since an optimiser may have changed its value.
        editor = Editor(_create_plan([edit], self.plan.registry), activations.device)
        editor.select_tokens(np.zeros(slot_count, np.int64))
        return editor.apply_edit(0, site, by_slot).reshape(activations.shape)


def _check_uniform(edit: Edit, registry: SiteRegistry) -> None:
    """Raise `ValueError` unless the edit does the same to every token."""
    if isinstance(edit, Edit):  # the plan rejects anything else
        if not (edit.at is None or (isinstance(edit.at, slice) and edit.at in _FULL_SLICES)):
            raise ValueError(f"{edit} has at={edit.at!r}, and apply_edits needs it to cover every position. {_ADVICE}")
        if edit.position_selectors or not (edit.pure or type(edit).apply is Apply.apply):
            raise ValueError(f"{edit} may depend on rows or positions, which apply_edits cannot tell. {_ADVICE}")
    try:
        for row_count in (1, 2):  # a list with an entry for each row cannot fit both
            _create_plan([edit], registry, row_count)
    except ValueError as error:
        error.add_note(f"apply_edits takes one value and one choice of heads for all rows. {_ADVICE}")
        raise


def _create_plan(edits: list[Edit], registry: SiteRegistry, row_count: int = 1) -> Plan:
    """Resolve edits against placeholder prompts."""
    return Plan([EncodedPrompt("", [0, 0])] * row_count, edits, registry, None, capabilities=ModelCapabilities())
