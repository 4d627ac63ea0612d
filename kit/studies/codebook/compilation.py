"""Check interventions against a model's codebooks, and compile them into one `Quantize` edit per site."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kit.probes import Codebook
from kit.studies.codebook.codes import LEGACY_CB_AT, Code, parse_site_name
from kit.studies.codebook.interventions import Intervention
from kit.studies.codebook.quantization import Quantize

# An intervention for every row, or a list with one entry per row.
type InterventionSpec = Intervention | Sequence[Intervention | Sequence[Intervention] | None] | None


def compile_interventions(
    codebooks: Mapping[str, Codebook], specs: Iterable[InterventionSpec], skip_first: bool
) -> list[Quantize]:
    """Return one edit for each of `codebooks`, in their order, that applies its part of `specs`."""
    by_site = defaultdict(list)
    for intervention, row_mask in _iterate_interventions(specs):
        for site, resolved in (*_resolve_codes(codebooks, intervention), *_resolve_ranks(codebooks, intervention)):
            at = slice(None) if resolved.at is None else resolved.at
            if skip_first and isinstance(at, int) and at == 0:
                raise ValueError("Position 0 is left unquantised (skip_first=True), so it has no codes to change.")
            if row_mask is not None:
                resolved = dataclasses.replace(resolved, at=[at if selected else None for selected in row_mask])
            by_site[site].append(resolved)
    return [
        Quantize(site, codebook, slice(1, None) if skip_first else None, by_site[site])
        for site, codebook in codebooks.items()
    ]


def resolve_code(codebooks: Mapping[str, Codebook], code: Code) -> tuple[str, Code]:
    """Return a code's site, and the code with an explicit head, a non-negative slot and no position."""
    site, *other_sites = _find_sites(codebooks, code.layer, code.place)
    if other_sites:
        choices = ", ".join(parse_site_name(name)[1] for name in (site, *other_sites))
        raise ValueError(f"{code}: layer {code.layer} has several codebook sites, so add cb_at, one of {choices}.")
    codebook = codebooks[site]
    head = 0 if code.head is None and codebook.groups == 1 else code.head
    slot = code.slot + codebook.k if code.slot is not None and code.slot < 0 else code.slot
    for name, value, size in [
        ("Head", head, codebook.groups),
        ("Code", code.code, codebook.n_codes),
        ("code_pos", slot or 0, codebook.k),
    ]:
        if value is None or not 0 <= value < size:
            raise ValueError(f"{code}: {name} must be from 0 to {size - 1}.")
    return site, dataclasses.replace(code, head=head, slot=slot, position=None)


def _find_sites(sites: Iterable[str], layer: int | None, place: str | None) -> list[str]:
    """Return the sites in `layer` whose `cb_at` is `place`. None matches anything."""
    cb_at = LEGACY_CB_AT.get(place or "", place)
    locations = {site: parse_site_name(site) for site in sites}
    matches = [
        site for site, location in locations.items() if layer in (None, location[0]) and cb_at in (None, location[1])
    ]
    if not matches:
        layers, cb_ats = (
            ", ".join(map(str, dict.fromkeys(column))) for column in zip(*locations.values(), strict=True)
        )
        raise ValueError(f"No codebook has layer={layer}, place={place!r}; the layers are {layers}, at {cb_ats}.")
    return matches


def _iterate_interventions(specs: Iterable[InterventionSpec]) -> Iterator[tuple[Intervention, list[bool] | None]]:
    """Yield each distinct intervention of each spec, with a mask of the rows that it applies to, or None for all."""
    for spec in specs:
        if isinstance(spec, Intervention):
            yield spec, None
        elif spec is not None:
            rows = [entry if isinstance(entry, list | tuple) else [entry] for entry in spec]
            for intervention in dict.fromkeys(item for row in rows for item in row if item is not None):
                if not isinstance(intervention, Intervention):
                    raise TypeError(f"Expected an intervention such as replace(codes), got {intervention!r}.")
                yield intervention, [intervention in row for row in rows]


def _resolve_codes(codebooks: Mapping[str, Codebook], intervention: Intervention) -> Iterator[tuple[str, Intervention]]:
    """Split an intervention's codes by site and position."""
    grouped = defaultdict(list)
    for code in intervention.codes:
        site, resolved = resolve_code(codebooks, code)
        grouped[site, code.position].append(resolved)
    for (site, position), codes in grouped.items():
        [(head, count)] = Counter(code.head for code in codes).most_common(1)
        if intervention.mode == "replace" and count > codebooks[site].k:
            raise ValueError(
                f"replace got {count} codes for head {head} of {site}, which has {codebooks[site].k} slots; "
                "use fewer, or append them."
            )
        yield site, Intervention(intervention.mode, codes, intervention.at if position is None else position)


def _resolve_ranks(codebooks: Mapping[str, Codebook], intervention: Intervention) -> Iterator[tuple[str, Intervention]]:
    """Yield the part of an intervention that selects codebooks by layer, head and place, once for each site."""
    mode, head, ranks = intervention.mode, intervention.head, intervention.ranks
    if ranks or mode == "disable":
        for site in _find_sites(codebooks, intervention.layer, intervention.place):
            if head is not None and not 0 <= head < codebooks[site].groups:
                raise ValueError(f"{mode}: head must be from 0 to {codebooks[site].groups - 1}, got {head}.")
            if mode == "block" and not all(0 <= rank < codebooks[site].k for rank in ranks):
                raise ValueError(f"block: ranks must be from 0 to {codebooks[site].k - 1}, got {list(ranks)}.")
            yield site, dataclasses.replace(intervention, codes=())
