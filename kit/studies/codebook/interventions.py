"""Interventions are values that describe a change to the active codes. `CodebookModel.intervene` applies them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kit.hooks.positions import At
from kit.studies.codebook.codes import Code, parse_codes

type Codes = str | Code | Iterable[Code]  # a string is parsed with `parse_codes`


@dataclass(frozen=True, eq=False)
class Intervention:
    """An intervention describes one change to the active codes, and is made by the function that `mode` names.

    Attributes:
        mode: "replace", "fill", "append", "ban", "block" or "disable".
        codes: The codes to insert or remove.
        at: Token positions, as in `kit.hooks`. None selects every token, generated ones included.
        ranks: The ranks to ban or block, where 0 is the most similar code.
        layer: Restricts `ranks` and "disable" to one block.
        head: Restricts `ranks` and "disable" to one group.
        place: Restricts `ranks` and "disable" to one `cb_at`.
    """

    mode: str
    codes: Sequence[Code] = ()
    at: At = None
    ranks: Sequence[int] = ()
    layer: int | None = None
    head: int | None = None
    place: str | None = None

    def __post_init__(self) -> None:
        if self.at is not None and any(code.position is not None for code in self.codes):
            raise ValueError(f"Give positions either as at={self.at!r} or as pos in the codes, not both.")


def replace(codes: Codes, at: At = None) -> Intervention:
    """Put codes in the weakest slots of their codebooks.

    Args:
        codes: In each codebook, the first code takes the weakest slot, the next the second weakest, and so on.
        at: Token positions, by default all.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("replace", _to_code_list(codes), at)


def fill(codes: Codes, at: At = None) -> Intervention:
    """Put one code in every slot of its codebook.

    Args:
        codes: If several belong to one codebook, the last is used.
        at: Token positions, by default all.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("fill", _to_code_list(codes), at)


def append(codes: Codes, at: At = None) -> Intervention:
    """Add codes in extra slots, so that a codebook with n of them takes the mean over k + n.

    Args:
        codes: The codes to add.
        at: Token positions, by default all.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("append", _to_code_list(codes), at)


def ban(
    codes: Codes = (),
    at: At = None,
    *,
    top: int = 0,
    layer: int | None = None,
    head: int | None = None,
    place: str | None = None,
) -> Intervention:
    """Exclude codes from the ranking, so that the next most similar ones take their slots.

    Args:
        codes: The codes to exclude.
        at: Token positions, by default all.
        top: Also exclude this many of the most similar remaining codes.
        layer: Restricts `top` to one block.
        head: Restricts `top` to one group.
        place: Restricts `top` to one `cb_at`.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("ban", _to_code_list(codes), at, range(top), layer, head, place)


def block(
    codes: Codes = (),
    at: At = None,
    *,
    ranks: Sequence[int] = (),
    layer: int | None = None,
    head: int | None = None,
    place: str | None = None,
) -> Intervention:
    """Replace active codes with zero vectors. The mean is still over k slots.

    Args:
        codes: The codes to zero wherever they are active.
        at: Token positions, by default all.
        ranks: Also zero these slots, where 0 holds the most similar code.
        layer: Restricts `ranks` to one block.
        head: Restricts `ranks` to one group.
        place: Restricts `ranks` to one `cb_at`.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("block", _to_code_list(codes), at, ranks, layer, head, place)


def disable(
    layer: int | None = None, head: int | None = None, place: str | None = None, *, at: At = None
) -> Intervention:
    """Let activations pass unquantised, by default in every codebook.

    Args:
        layer: Disable only the codebooks of this block.
        head: Disable only this group.
        place: Disable only the codebooks at this `cb_at`.
        at: Token positions, by default all.

    Returns:
        An intervention for `CodebookModel.intervene`.
    """
    return Intervention("disable", at=at, layer=layer, head=head, place=place)


def _to_code_list(codes: Codes) -> list[Code]:
    if isinstance(codes, str):
        return parse_codes(codes)
    return [codes] if isinstance(codes, Code) else list(codes)
