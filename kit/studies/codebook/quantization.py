"""The edit that applies one site's codebook and interventions.

Before the model runs, the host turns each combination of interventions into one row of a few tables. Applying them
then takes fixed shapes and no transfers, however many conditions share a batch.

Shapes: T tokens, G groups (heads), k slots, d dimensions per group.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Self

import torch
from torch import Tensor

from kit import hooks, probes
from kit.studies.codebook.codes import Code
from kit.studies.codebook.interventions import Intervention

# Each table is [T, G, entries], padded with _EMPTY. A table without any entry is absent.
#   banned_codes, blocked_codes, appended_codes:  code ids, sorted
#   banned_ranks:   one entry for each of the most similar codes that is skipped
#   forced_codes:   by slot, the code that overwrites it
#   blocked_ranks:  by slot, an entry if the slot is zeroed
#   disabled:       an entry if the group is not quantised
type Tables = Mapping[str, Tensor]

_EMPTY = -1


class Quantize(hooks.Edit):
    """Replace activations with the mean of their active codes.

    Args:
        site: The site of `codebook`.
        codebook: The codes.
        at: The positions to quantise.
        interventions: This site's part of each intervention, from `compile_interventions`.
    """

    deterministic = pure = True

    def __init__(
        self, site: str, codebook: probes.Codebook, at: hooks.positions.At, interventions: Sequence[Intervention]
    ) -> None:
        super().__init__(site, at=at)
        self.codebook, self.interventions = codebook, interventions
        self.position_selectors = [intervention.at for intervention in interventions]

    def move_to(self, device: torch.device) -> Self:
        self.codebook.to(device)
        return self

    def build_operands(self, combinations: Sequence[tuple[int, ...]]) -> dict[str, Tensor]:
        rows = [
            self._build_entries([self.interventions[index] for index in combination], head)
            for combination in combinations
            for head in range(self.codebook.groups)
        ]
        tables = {}
        for name in {name for row in rows for name, entries in row.items() if set(entries) - {_EMPTY}}:
            columns = list(zip_longest(*(row[name] for row in rows), fillvalue=_EMPTY))
            table = torch.tensor(columns).T.unflatten(0, (len(combinations), -1)).contiguous()
            tables[name] = table if name in ("forced_codes", "blocked_ranks") else table.sort().values
        return tables

    def apply(self, x: Tensor, value: Tables | None, tokens: hooks.TokenMetadata) -> Tensor:
        codebook, tables = self.codebook, value or {}
        if codebook.training:
            if self.interventions:
                raise ValueError("Interventions apply in evaluation only; train the model without them.")
            return codebook(x)
        normalized = codebook.normalize(x)  # [T, G, d]
        quantized = codebook.decode(self._select_codes(normalized, tables, tokens))
        if (appended := tables.get("appended_codes")) is not None:
            total = quantized * codebook.k + codebook.decode(appended) * appended.shape[-1]
            quantized = total / (codebook.k + (appended != _EMPTY).sum(-1, keepdim=True))
        if torch.is_grad_enabled():  # the straight-through estimator
            quantized = quantized + (normalized - normalized.detach())
        if "disabled" in tables:
            quantized = torch.where(tables["disabled"] == _EMPTY, quantized, x.reshape(quantized.shape))
        return quantized.reshape(x.shape)

    def _select_codes(self, normalized: Tensor, tables: Tables, tokens: hooks.TokenMetadata) -> Tensor:
        """Return the active ids [T, G, k] after bans, then overwrites, then blocks."""
        ids = self._find_allowed_codes(normalized, tables)
        if (forced := tables.get("forced_codes")) is not None:
            ids = torch.where(forced == _EMPTY, ids, forced)
        if "blocked_codes" in tables:
            ids = ids.masked_fill(_is_listed(ids, tables["blocked_codes"]), _EMPTY)
        if "blocked_ranks" in tables:
            ids = ids.masked_fill(tables["blocked_ranks"] != _EMPTY, _EMPTY)
        return ids

    def _find_allowed_codes(self, normalized: Tensor, tables: Tables) -> Tensor:
        """Return the ids [T, G, k] of the most similar codes that are not banned."""
        max_banned = sum(tables[name].shape[-1] for name in ("banned_codes", "banned_ranks") if name in tables)
        ranked = self.codebook.find_nearest_codes(normalized, min(self.codebook.k + max_banned, self.codebook.n_codes))
        if not max_banned:
            return ranked
        allowed = torch.ones_like(ranked, dtype=torch.bool)
        if "banned_codes" in tables:
            allowed &= ~_is_listed(ranked, tables["banned_codes"])
        if "banned_ranks" in tables:
            allowed &= allowed.cumsum(-1) > (tables["banned_ranks"] != _EMPTY).sum(-1, keepdim=True)
        allowed_first = allowed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        return ranked.gather(-1, allowed_first[..., : self.codebook.k])

    def _build_entries(self, interventions: Sequence[Intervention], head: int) -> dict[str, list[int]]:
        """Return each table's entries for one head, at a token that all of `interventions` cover."""
        k, label = self.codebook.k, f"head {head} of {self.sites[0]}"
        codes: dict[str, list[Code]] = {"replace": [], "fill": [], "append": [], "ban": [], "block": [], "disable": []}
        ranks: dict[str, set[int]] = {}  # like `codes` by mode, but only for the modes that select this head
        for intervention in interventions:
            codes[intervention.mode] += [code for code in intervention.codes if code.head == head]
            if intervention.head in (None, head):
                ranks.setdefault(intervention.mode, set()).update(intervention.ranks)

        if (replaced_count := sum(code.slot is None for code in codes["replace"])) > k:
            raise ValueError(f"The interventions put {replaced_count} codes in {label}, more than its {k} slots.")
        if self.codebook.n_codes - len({code.code for code in codes["ban"]}) - len(ranks.get("ban", ())) < k:
            raise ValueError(f"The bans leave fewer than {k} codes in {label}.")
        free_slots = list(range(k))  # the weakest is last
        forced = {free_slots.pop() if code.slot is None else code.slot: code.code for code in codes["replace"]}
        forced |= {slot: code.code for code in codes["fill"] for slot in range(k)}
        return {
            "banned_codes": [code.code for code in codes["ban"]],
            "blocked_codes": [code.code for code in codes["block"]],
            "appended_codes": [code.code for code in codes["append"]],
            "banned_ranks": list(ranks.get("ban", ())),
            "forced_codes": [forced.get(slot, _EMPTY) for slot in range(k)],
            "blocked_ranks": [slot if slot in ranks.get("block", ()) else _EMPTY for slot in range(k)],
            "disabled": [head] if "disable" in ranks else [],
        }


class RecordingQuantize(Quantize):
    """Quantise as `edit` does, and store each token's active codes in `ids` [rows, tokens, G, k]."""

    deterministic = False  # rows then share no computation, so every token of every row is recorded

    def __init__(self, edit: Quantize, row_count: int, token_count: int) -> None:
        super().__init__(edit.sites[0], edit.codebook, edit.at, edit.interventions)
        shape = row_count, token_count, edit.codebook.groups, edit.codebook.k
        self.ids = torch.full(shape, _EMPTY, dtype=torch.int32)

    def _select_codes(self, normalized: Tensor, tables: Tables, tokens: hooks.TokenMetadata) -> Tensor:
        ids = super()._select_codes(normalized, tables, tokens)
        self.ids[tokens.rows.cpu(), tokens.positions.cpu()] = ids.to(self.ids)
        return ids


def _is_listed(ids: Tensor, sorted_lists: Tensor) -> Tensor:
    """Return whether each of `ids` [T, G, n] occurs in its own list of `sorted_lists` [T, G, entries]."""
    columns = torch.searchsorted(sorted_lists, ids).clamp(max=sorted_lists.shape[-1] - 1)
    return sorted_lists.gather(-1, columns) == ids
