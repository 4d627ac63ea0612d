"""Apply a plan's edits to the activations of one batch.

The host decides which slots each edit covers, and uploads that selection in one transfer. The hooks then work on
device tensors alone. While decoding, a selection usually stays the same from step to step, and is reused.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kit.hooks.edits import TokenMetadata
from kit.hooks.plan import UNEDITED, Indices, Plan
from kit.hooks.sites import Site


class _Selection(NamedTuple):
    """The tokens that one edit covers. Each tensor is [tokens]."""

    slots: Tensor
    operand_indices: Tensor
    rows: Tensor
    positions: Tensor


class Editor:
    """Call `select_tokens` before each forward pass, and `apply_edit` from the hook of each edited site."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self._selections: list[_Selection] = []  # by edit
        self._operand_indices: list[Indices] = []  # by edit, [slots]

    def select_tokens(self, token_indices: Indices) -> None:
        """Set the token index that each slot holds in the next forward pass."""
        previous = self._operand_indices
        self._operand_indices = [resolved.operand_indices[token_indices] for resolved in self.plan.edits]
        is_reusable = len(previous) == len(self.plan.edits) and all(resolved.edit.pure for resolved in self.plan.edits)
        if is_reusable and all(map(np.array_equal, previous, self._operand_indices)):
            return
        tables = []  # by edit, [fields of _Selection, tokens]
        for operand_indices in self._operand_indices:
            slots = np.flatnonzero(operand_indices != UNEDITED)
            rows, positions = self.plan.rows[token_indices[slots]], self.plan.positions[token_indices[slots]]
            tables.append(np.stack([slots, operand_indices[slots], rows, positions]))
        uploaded = torch.from_numpy(np.concatenate(tables, axis=1)).to(self.device)
        token_counts = [table.shape[1] for table in tables]
        self._selections = [_Selection(*fields) for fields in uploaded.split(token_counts, dim=1)]

    def apply_edit(self, edit_index: int, site: Site, activations: Tensor) -> Tensor:
        """Return `activations` [slots, ...] with one edit applied. The model's own tensor is left unchanged."""
        selection = self._selections[edit_index]
        if not len(selection.slots):
            return activations
        device = activations.device
        if device != selection.slots.device:  # the model is split across devices
            selection = self._selections[edit_index] = _Selection(*(field.to(device) for field in selection))
        edit, operands, heads = self.plan.edits[edit_index].move_to(device)
        # Any other edit might modify its input in place, so it gets a copy.
        covers_all = edit.pure and len(selection.slots) == len(activations) and not torch.is_grad_enabled()
        selected = activations if covers_all else activations[selection.slots]
        original = selected if heads is None else selected[:, heads]

        value = operands
        if isinstance(operands, dict):
            value = {name: table[selection.operand_indices] for name, table in operands.items()}
        elif operands is not None:
            if original.shape[1:] != operands.shape[1:] == selected.shape[1:]:  # the value covers every head
                operands = operands[:, heads]
            if operands.ndim == 1:
                operands = operands.reshape(-1, *[1] * (original.ndim - 1))
            elif operands.shape[1:] != original.shape[1:]:
                shapes = f"{list(operands.shape[1:])}, and {site.name} has {list(original.shape[1:])}"
                raise ValueError(f"{edit}: the value has shape {shapes}.")
            value = operands if edit.pure and len(operands) == 1 else operands[selection.operand_indices]

        edited = edit.apply(original, value, TokenMetadata(selection.rows, selection.positions))
        if not isinstance(edited, Tensor) or edited.shape != original.shape:
            raise ValueError(f"{edit} must return a tensor of the shape that it was given, {list(original.shape)}.")
        edited = edited.to(activations.dtype)
        if heads is not None:
            edited, edited_heads = selected.clone(), edited
            edited[:, heads] = edited_heads
        return edited if covers_all else activations.index_copy(0, selection.slots, edited)
