"""The work of one call, validated and resolved before anything touches the model.

Every token of every sequence has a *token index*: its sequence's start plus its position. An edit becomes a table
from token index to operand, which is all that batching and the hooks need to know about it.
"""

import copy
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.autograd import forward_ad

from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.edits import Add, Edit, Replace, convert_to_tensor
from kit.hooks.positions import At, resolve_positions
from kit.hooks.sites import Site, SiteRegistry
from kit.hooks.tokens import EncodedPrompt, Tokenizer, convert_to_list

type Indices = NDArray[np.int64]
type Operands = Tensor | dict[str, Tensor] | None  # each tensor is [operands, ...]
type DeviceEdit = tuple[Edit, Operands, Tensor | int | None]  # an edit, its operands and its heads, on one device
type HeadChoice = tuple[int, ...] | int | None  # None is all heads, and an int drops the head axis
UNEDITED = -1


@dataclass(frozen=True)
class ResolvedEdit:
    """An edit with its sites looked up and its positions resolved."""

    edit: Edit
    sites: list[Site]
    operands: Operands
    operand_indices: Indices  # by token index: a row of `operands`, or UNEDITED
    heads: HeadChoice
    _by_device: dict[torch.device, DeviceEdit] = field(default_factory=dict)

    def move_to(self, device: torch.device) -> DeviceEdit:
        """Return the edit on `device`. Its tensors are copied there once per call."""
        if device not in self._by_device:
            head_index = torch.tensor(self.heads).to(device) if isinstance(self.heads, tuple) else self.heads
            self._by_device[device] = self.edit.move_to(device), send_to_device(self.operands, device), head_index
        return self._by_device[device]


class Plan:
    """The token sequences of one call, and the edits on them. It does not change once it is built.

    Sequence i belongs to prompt `prompt_indices[i]`; when scoring, a prompt has one sequence per option.
    Up to `max_continuation_length` tokens may follow a prompt, as an option or as generated text.
    The `tokenwise_modules` can run on selected tokens. Of those, the `upstream_modules` run before any edit, so they
    give a token the same output in every sequence with the same prefix. The `capabilities` are the optimisations that
    the call may use.
    """

    def __init__(
        self,
        prompts: Sequence[EncodedPrompt],
        edits: Sequence[Edit],
        registry: SiteRegistry,
        tokenizer: Tokenizer,
        *,
        sequences: Sequence[list[int]] = (),
        prompt_indices: Sequence[int] = (),
        max_continuation_length: int = 0,
        capabilities: ModelCapabilities,
    ) -> None:
        self.prompts, self.tokenizer, self.max_continuation_length = prompts, tokenizer, max_continuation_length
        self.sequences = sequences or [prompt.ids for prompt in prompts]
        self.prompt_indices = prompt_indices or range(len(prompts))
        max_lengths = np.array([len(prompts[row].ids) + max_continuation_length for row in self.prompt_indices])
        self.starts: Indices = np.cumsum(max_lengths) - max_lengths  # by sequence
        # By token index. The extra entry at the end, index -1, stands for padding and is never edited.
        self.rows = np.append(np.repeat(self.prompt_indices, max_lengths), 0)
        self.positions = np.append(np.arange(max_lengths.sum()) - np.repeat(self.starts, max_lengths), 0)
        self._resolved_positions: dict[int, tuple[At, list[list[int]], Indices]] = {}  # by id(at), which it keeps alive
        parts = [part for edit in edits for part in _split_by_site(edit)]
        self.edits = [resolved for part in parts for resolved in self._resolve_edit(part, registry)]
        self.edited_sites = [site for resolved in self.edits for site in resolved.sites]
        self.registry, self.capabilities = registry, capabilities
        skips_tokens = capabilities.skips_tokens and not any(site.is_module_path for site in self.edited_sites)
        self.tokenwise_modules = registry.get_upstream_modules([]) if skips_tokens else []
        self.upstream_modules = registry.get_upstream_modules(self.edited_sites) if skips_tokens else []

    def compute_prefix_keys(self) -> dict[int, list[int]]:
        """Return a key for each token, by sequence. Equal keys mean an equal token with equal edits."""
        if not self.edits:
            return dict(enumerate(self.sequences))
        lengths = [len(ids) for ids in self.sequences]
        token_indices = np.concatenate(
            [start + np.arange(length) for start, length in zip(self.starts, lengths, strict=True)]
        )
        keys = self.refine_keys(np.concatenate(self.sequences), token_indices, self.edits)
        return dict(enumerate(map(np.ndarray.tolist, np.split(keys, np.cumsum(lengths)[:-1]))))

    def refine_keys(self, keys: Indices, token_indices: Indices, edits: Sequence[ResolvedEdit]) -> Indices:
        """Return new keys for these tokens, which are equal where both their `keys` and these edits of them are."""
        for resolved in edits:
            variants = resolved.operand_indices[token_indices]
            if not resolved.edit.deterministic:
                variants = np.where(variants == UNEDITED, UNEDITED, self.rows[token_indices])
            if variants.min() < variants.max():
                _, keys = np.unique(keys * (variants.max() + 2) + variants + 1, return_inverse=True)
        return keys

    def list_stages(self) -> Iterator[tuple[list[ResolvedEdit], list[nn.Module]]]:
        """Split the `tokenwise_modules` wherever an edit begins. Yield the edits that begin, and the modules after."""
        starts = [len(self.registry.get_upstream_modules(resolved.sites)) for resolved in self.edits]
        edited_modules = {site.module for site in self.edited_sites}
        for start, stop in itertools.pairwise(sorted({0, *starts, len(self.tokenwise_modules)})):
            edits = [resolved for resolved, index in zip(self.edits, starts, strict=True) if index == start]
            modules = self.tokenwise_modules[start:stop]  # an edit inside one needs it to run on every slot
            yield edits, [module for module in modules if edited_modules.isdisjoint({*module.modules()} - {module})]

    def _resolve_edit(self, edit: Edit, registry: SiteRegistry) -> Iterator[ResolvedEdit]:
        """Yield the edit once for each distinct choice of heads, restricted to the rows that make that choice."""
        sites = [registry.get_editable_site(name) for name in edit.sites]
        rows_by_heads = _group_rows_by_heads(edit, sites, len(self.prompts))
        positions, token_indices = self._resolve_positions(edit.at)
        operand_indices = np.full(len(self.rows), UNEDITED)
        operands: Operands
        if edit.position_selectors:
            combinations, operand_indices[token_indices] = self._group_by_selectors(edit, token_indices)
            operands = edit.build_operands(combinations)
        else:
            has_head_axis = sites[0].head_count and not any(isinstance(heads, int) for heads in rows_by_heads)
            operands, indices_by_row = _stack_operands(edit, 2 if has_head_axis else 1, list(map(len, positions)))
            operand_indices[token_indices] = np.concatenate([indices_by_row[row] for row in self.prompt_indices])
        for heads, is_selected in rows_by_heads.items():
            yield ResolvedEdit(
                edit, sites, operands, np.where(is_selected[self.rows], operand_indices, UNEDITED), heads
            )

    def _group_by_selectors(self, edit: Edit, token_indices: Indices) -> tuple[list[tuple[int, ...]], Indices]:
        """Return the distinct combinations of selectors that cover these tokens, and each token's combination."""
        combinations: list[tuple[int, ...]] = [()]
        assigned = np.zeros(len(self.rows), np.int64)  # by token index
        for selector_index, at in enumerate(edit.position_selectors):
            _, selected = self._resolve_positions(at)
            previous, inverse = np.unique(assigned[selected], return_inverse=True)
            assigned[selected] = len(combinations) + inverse
            combinations += [(*combinations[index], selector_index) for index in previous]
        used, inverse = np.unique(assigned[token_indices], return_inverse=True)
        return [combinations[index] for index in used], inverse

    def _resolve_positions(self, at: At) -> tuple[list[list[int]], Indices]:
        """Return positions by prompt, and their token indices. Edits often share one `at`, which is resolved once."""
        if id(at) not in self._resolved_positions:
            selector = slice(None) if at is None else at
            positions = resolve_positions(selector, self.prompts, self.tokenizer, self.max_continuation_length)
            token_indices = [
                start + position
                for start, row in zip(self.starts.tolist(), self.prompt_indices, strict=True)
                for position in positions[row]
            ]
            self._resolved_positions[id(at)] = at, positions, np.array(token_indices, dtype=np.int64)
        return self._resolved_positions[id(at)][1:]


def _split_by_site(edit: Edit) -> Iterator[Edit]:
    """Yield the edit, or a copy for each of its sites if its value is a dict by site."""
    if not isinstance(edit, Edit):
        raise TypeError(f"{edit!r} is not an edit; wrap a function as kit.hooks.Apply(site, function).")
    if not isinstance(edit.value, Mapping):
        yield edit
        return
    for name in edit.sites:
        if name not in edit.value:
            raise ValueError(f"{edit}: the value has no entry for {name}, only for {list(edit.value)}.")
        part = copy.copy(edit)
        part.sites, part.value = [name], edit.value[name]
        yield part


def _group_rows_by_heads(edit: Edit, sites: list[Site], row_count: int) -> dict[HeadChoice, NDArray[np.bool_]]:
    """Return each choice of heads in `edit.heads`, with a mask [rows] of the rows that it applies to."""
    if edit.heads is None:
        return {None: np.ones(row_count, bool)}
    heads = convert_to_list(edit.heads, "heads") if isinstance(edit.heads, Iterable) else edit.heads
    choices: list[tuple[int, ...] | int]
    if not isinstance(heads, list):
        choices = [operator.index(heads)] * row_count
    elif not any(entry is None or np.ndim(entry) for entry in heads):
        choices = [tuple(map(operator.index, heads))] * row_count
    elif len(heads) == row_count:
        choices = [() if entry is None else tuple(map(operator.index, np.atleast_1d(entry))) for entry in heads]
    else:
        raise ValueError(f"{edit}: heads={heads} is nested, so it needs one entry for each of the {row_count} prompts.")
    distinct_choices = [choice for choice in dict.fromkeys(choices) if choice != ()]
    for site in sites:
        if not all(0 <= head < site.head_count for choice in distinct_choices for head in np.atleast_1d(choice)):
            valid = f"heads 0 to {site.head_count - 1}" if site.head_count else "no heads (attn.hook_z has)"
            raise ValueError(f"{edit}: heads={edit.heads}, but {site.name} has {valid}.")
    return {choice: np.array([entry == choice for entry in choices]) for choice in distinct_choices}


def _stack_operands(edit: Edit, activation_ndim: int, counts: list[int]) -> tuple[Tensor | None, list[Indices]]:
    """Return the edit's operands stacked, and for each row the operand index of each of its `counts[row]` positions."""
    value = cast("ArrayLike | None", edit.value)  # a mapping has been split by site
    if value is None:
        if isinstance(edit, Add | Replace):
            raise ValueError(f"{edit} needs a value.")
        return None, [np.zeros(count, np.int64) for count in counts]
    if isinstance(value, list | tuple) and getattr(value[0], "ndim", 0) == activation_ndim + 1:  # one per position
        by_row = [convert_to_tensor(row_values) for row_values in value]
        if list(map(len, by_row)) != counts:
            raise ValueError(f"{edit}: the rows have {list(map(len, by_row))} values for {counts} positions.")
        operands = torch.cat(by_row)
        indices = _index_distinct_operands(operands)
    else:
        operands = convert_to_tensor(value)
        operands = operands[None] if operands.ndim <= activation_ndim else operands
        if len(operands) not in (1, len(counts)):
            raise ValueError(f"{edit}: the value has {len(operands)} rows for {len(counts)} prompts.")
        indices = np.resize(_index_distinct_operands(operands), len(counts)).repeat(counts)
    if not operands.isfinite().all():
        raise ValueError(f"{edit}: the value holds NaN or infinity.")
    return operands, np.split(indices, np.cumsum(counts)[:-1])


def _index_distinct_operands(operands: Tensor) -> Indices:
    """Return the index of the first operand that equals each one, so that rows with equal edits can share work."""
    requires_grad, operands = operands.requires_grad, operands + 0.0  # adding 0.0 turns -0.0 into 0.0
    is_transformed = torch.func.debug_unwrap(operands) is not operands  # inside torch.func.jvp or torch.func.grad
    if requires_grad or is_transformed or forward_ad.unpack_dual(operands).tangent is not None:
        return np.arange(len(operands))  # each one has its own derivative
    first_indices: dict[bytes, int] = {}
    keys = (operand.tobytes() for operand in operands.cpu().numpy())
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], dtype=np.int64)
