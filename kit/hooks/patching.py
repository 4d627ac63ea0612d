"""Activation patching: how much of the difference between two prompts each site, position or head carries."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from kit.hooks.edits import Add, Edits, Replace, Sites
from kit.hooks.language_model import LanguageModel
from kit.hooks.positions import At, resolve_positions
from kit.hooks.runner import use_inference_mode
from kit.hooks.tokens import (
    Option,
    Options,
    Prompt,
    Prompts,
    RowError,
    decode_ids,
    encode_options,
    encode_prompts,
    list_options,
    list_prompts,
    renumber_rows,
)
from kit.progress import create_progress_bar

if TYPE_CHECKING:
    import pandas as pd

_MIN_MARGIN_DIFFERENCE = 1e-4  # a smaller one is within the rounding of float32 logits
_BATCH_TOKENS = 256  # of the pairs whose activations at every site are held at once
_BATCH_CELLS = 512  # in one call, which has a table over all of its tokens for each site and head


class _Pair(NamedTuple):
    row: int
    clean: Prompt
    corrupted: Prompt
    options: list[Option]
    token_ids: list[int]  # of the corrupted prompt
    positions: list[int]  # to patch
    clean_margin: float
    corrupted_margin: float


class _Cell(NamedTuple):
    """One patch. Its tensors are [positions, ...], with a head axis of length 1 if it has a `head`."""

    pair: _Pair
    site: str
    positions: list[int]
    head: int | None
    clean: Tensor
    difference: Tensor  # clean minus corrupted

    def drop_equal_positions(self) -> "_Cell":
        """Return an equivalent patch, without the positions at which it changes nothing."""
        differs = self.difference.flatten(1).any(1)
        positions = list(itertools.compress(self.positions, differs.tolist()))
        return self._replace(positions=positions, clean=self.clean[differs], difference=self.difference[differs])


def compute_patching_effects(
    lm: LanguageModel,
    clean: Prompts,
    corrupted: Prompts,
    options: Options,
    sites: Sites,
    method: Literal["exact", "attribution"] = "exact",
    *,
    by: Literal["position", "head"] | None = None,
    at: At = None,
) -> "pd.DataFrame":
    """Patch clean activations into the corrupted prompt, one site and one position or head at a time.

    The margin is the first option's score minus the second's. A patch's effect is the margin that it gives, scaled to
    0 for the corrupted prompt and 1 for the clean one.

    Args:
        lm: The model. Its standing edits apply to both prompts.
        clean: The prompt that the activations come from, or a list with one for each pair.
        corrupted: The prompt that is patched, or a list. Each must have as many tokens as its clean prompt.
        options: Two continuations, or a list of two for each pair.
        sites: A site's name, or several names.
        method: "exact" runs the model for each patch. "attribution" is the first-order approximation, (clean −
            corrupted activation) · gradient at the corrupted prompt, which takes one backward pass for all patches.
        by: "position" patches the whole activation at one position, and "head" patches one head at all positions.
            The default is "head" at a site that has heads, and "position" elsewhere.
        at: The positions to patch, resolved in the corrupted prompt. The default is all of them.

    Returns:
        A table with a row for each patch, and the columns `site`, `position`, `token` (of the corrupted prompt) and
        `effect`. Patches by head have a `head`, and no position or token. A list of pairs adds their index as `pair`.
        `site` is categorical, so a pivot keeps the order of `sites`.

    Example:
        >>> prompts = "The capital of France is", "The capital of Italy is"
        >>> effects = kit.hooks.compute_patching_effects(lm, *prompts, [" Paris", " Rome"], "blocks.0.hook_resid_pre")
        >>> effects.effect.round(2).tolist()
        [0.0, 0.0, 0.0, 1.0, 0.0]
    """
    import pandas as pd

    if method not in ("exact", "attribution"):
        raise ValueError(f"Unknown method={method!r}; choose from exact, attribution.")
    if by not in ("position", "head", None):
        raise ValueError(f"Unknown by={by!r}; choose from position, head.")
    if not (names := [sites] if isinstance(sites, str) else list(sites)):
        raise ValueError("There is nothing to patch: `sites` is empty.")
    head_counts = {name: lm.backend.sites.get_editable_site(name).head_count for name in names}
    if by == "head" and (headless := [name for name in names if not head_counts[name]]):
        raise ValueError(f"by='head' needs sites with heads, such as attn.hook_z, got {headless}.")
    head_counts = dict.fromkeys(names, 0) if by == "position" else head_counts
    pairs = _list_pairs(lm, clean, corrupted, options, at)
    batch_size = max(1, _BATCH_TOKENS // max(len(pair.token_ids) for pair in pairs))
    estimate_effects = _run_patches if method == "exact" else _attribute_patches
    records = []
    with create_progress_bar("Patching", len(pairs)) as progress_bar:
        for batch in itertools.batched(pairs, batch_size):
            cells = _list_cells(lm, batch, head_counts)
            for cell, change in zip(cells, estimate_effects(lm, cells), strict=True):
                position = cell.positions[0] if cell.head is None else None
                token = None if position is None else decode_ids(lm.tokenizer, [cell.pair.token_ids[position]])
                effect = change / (cell.pair.clean_margin - cell.pair.corrupted_margin) + 0.0  # and not -0.0
                records.append((cell.pair.row, cell.site, position, token, cell.head, effect))
            progress_bar.update(len(batch))
    table = pd.DataFrame(records, columns=["pair", "site", "position", "token", "head", "effect"])
    table = table.astype(
        {"site": pd.CategoricalDtype(list(head_counts), ordered=True), "position": "Int64", "head": "Int64"}
    )
    is_single = isinstance(clean, str) or (isinstance(clean, Sequence) and isinstance(clean[0], Mapping))
    is_used = {"pair": not is_single, "head": any(head_counts.values())}
    return table[[column for column in table if is_used.get(column, True)]]


def _list_pairs(lm: LanguageModel, clean: Prompts, corrupted: Prompts, options: Options, at: At) -> list[_Pair]:
    """Validate and score the pairs. An option that merges with a prompt's last token takes it out of the prompt."""
    prompts = list_prompts(clean), list_prompts(corrupted)
    if (count := len(prompts[0])) != len(prompts[1]):
        raise ValueError(
            f"`clean` has {count} prompts and `corrupted` has {len(prompts[1])}; give one of each per pair."
        )
    row_options = list_options(options, count)
    sources, targets = (
        encode_options(lm.tokenizer, encode_prompts(lm.tokenizer, rows), row_options)[0] for rows in prompts
    )
    positions = resolve_positions(slice(None) if at is None else at, targets, lm.tokenizer)
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if len(row_options[row]) != 2:
            raise RowError(row, f"`options` must be two continuations, got {row_options[row]}.")
        if len(source.ids) != len(target.ids):
            lengths = f"the clean prompt has {len(source.ids)} tokens and the corrupted one has {len(target.ids)}"
            raise RowError(row, f"{lengths}, so their positions do not align; compare them with lm.tokens.")
        if not positions[row]:
            raise RowError(row, "`at` selects no token to patch.")
    with renumber_rows([*range(count)] * 2):
        margins = _compute_margins(lm.score(prompts[0] + prompts[1], row_options * 2)).view(2, count)
    for row, difference in enumerate((margins[0] - margins[1]).tolist()):
        if not _MIN_MARGIN_DIFFERENCE < abs(difference) < torch.inf:
            reason = f"the margins of the clean and the corrupted prompt differ by {difference:.2g}"
            raise RowError(row, f"{reason}, which cannot scale an effect; choose options that tell the prompts apart.")
    token_ids = [target.ids for target in targets]
    return list(map(_Pair, range(count), *prompts, row_options, token_ids, positions, *margins.tolist()))


def _list_cells(lm: LanguageModel, pairs: Sequence[_Pair], head_counts: dict[str, int]) -> list[_Cell]:
    """Read the pairs' activations, and split them by head at each site that has a head count, or else by position."""
    prompts = [pair.clean for pair in pairs] + [pair.corrupted for pair in pairs]
    with renumber_rows([pair.row for pair in pairs] * 2):
        activations = lm.read(prompts, list(head_counts), [pair.positions for pair in pairs] * 2, pool="none")
    cells: list[_Cell] = []
    for (index, pair), (site, head_count) in itertools.product(enumerate(pairs), head_counts.items()):
        clean, corrupted = activations[site][index :: len(pairs)]
        heads = range(head_count) or [None] * len(clean)
        positions = [pair.positions] * head_count or [[position] for position in pair.positions]
        parts = (values.split(1, dim=1 if head_count else 0) for values in (clean, clean - corrupted))
        cells += map(partial(_Cell, pair, site), positions, heads, *parts)
    return cells


def _run_patches(lm: LanguageModel, cells: list[_Cell]) -> list[float]:
    """Return the change in the margin under each patch, from a row of its own.

    The engine shares the rows' tokens before the patch, and their blocks below it. Equal activations need no patch.
    """
    changes = [0.0] * len(cells)
    patches = {index: cell.drop_equal_positions() for index, cell in enumerate(cells) if cell.difference.any()}
    for indices in itertools.batched(patches, _BATCH_CELLS):
        batch = [patches[index] for index in indices]
        edits = [_build_edit(site, batch) for site in dict.fromkeys(cell.site for cell in batch)]
        margins = _score_corrupted(lm, [cell.pair for cell in batch], edits)
        for index, margin in zip(indices, margins.tolist(), strict=True):
            changes[index] = margin - cells[index].pair.corrupted_margin
    return changes


def _build_edit(site: str, cells: list[_Cell]) -> Replace:
    """Return the edit of a batch with a row for each cell, which leaves the rows of other sites unedited."""
    template = next(cell for cell in cells if cell.site == site)
    values = [cell.clean if cell.site == site else template.clean[:0] for cell in cells]
    at = [cell.positions if cell.site == site else None for cell in cells]
    heads = [[cell.head] if cell.site == site and cell.head is not None else None for cell in cells]
    return Replace(site, values, at=at, heads=heads if any(heads) else None)


def _attribute_patches(lm: LanguageModel, cells: list[_Cell]) -> list[float]:
    """Return the derivative of the margin with respect to the fraction of each patch that is applied, at 0."""
    fractions = torch.zeros(len(cells), requires_grad=True)
    pairs = list({cell.pair.row: cell.pair for cell in cells}.values())
    with use_inference_mode(lm.model), torch.enable_grad():
        parts = defaultdict(list)  # by site and pair
        for cell, fraction in zip(cells, fractions, strict=True):
            parts[cell.site, cell.pair.row].append(fraction * cell.difference)
        axes = {cell.site: 0 if cell.head is None else 1 for cell in cells}
        values = {site: [torch.cat(parts[site, pair.row], axis) for pair in pairs] for site, axis in axes.items()}
        edit = Add(list(values), values, at=[pair.positions for pair in pairs])
        [derivatives] = torch.autograd.grad(_score_corrupted(lm, pairs, [edit], gradients=True).sum(), fractions)
    if not derivatives.isfinite().all():
        raise ValueError("The gradients of the margin are not finite; use method='exact', or dtype='float32'.")
    return derivatives.tolist()


def _score_corrupted(lm: LanguageModel, pairs: list[_Pair], edits: Edits, *, gradients: bool = False) -> Tensor:
    prompts, options = [pair.corrupted for pair in pairs], [pair.options for pair in pairs]
    with renumber_rows([pair.row for pair in pairs]):
        return _compute_margins(lm.score(prompts, options, edits=edits, gradients=gradients))


def _compute_margins(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]
