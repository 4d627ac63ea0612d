"""Code identifiers, and the authors' text format for lists of them: `Code: 5, Layer: 0, Head: 13`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kit import store
from kit.data.sources import read_text, resolve_file

# The authors call a codebook's position within a block `cb_at`. The public argument for it is `place`.
CB_AT_TO_SITE = {
    "attn_preproj": "attn.hook_z",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "mlp_mid": "mlp.hook_post",
    "transformer_block": "hook_resid_post",
}
LEGACY_CB_AT = {"preproj_attention": "attn_preproj", "attention": "attn"}

_FIELD_TO_ATTRIBUTE = {
    "code": "code",
    "layer": "layer",
    "head": "head",
    "cb_at": "place",
    "pos": "position",
    "code_pos": "slot",
}
_NOTE_TYPES = {"description": str, "regex": str, "prec": float, "recall": float, "num_acts": int}
_FIELD_TYPES: dict[str, Any] = dict.fromkeys(_FIELD_TO_ATTRIBUTE, int) | {"cb_at": str.lower} | _NOTE_TYPES
# A value is a JSON string, or extends to the next known field, so that a description may contain commas.
_FIELD_PATTERN = re.compile(
    rf"""\s*(\w+)\s*:\s*
    (?:("(?:[^"\\]|\\.)*")|(.*?))\s*
    (?:[,;\t]\s*(?=(?:{"|".join(_FIELD_TYPES)})\s*:)|[,;]?$)""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Code:
    """A code identifies one vector of one codebook. Every number counts from 0, and `str` gives the authors' format.

    Attributes:
        code: The vector's id within its codebook.
        layer: The block that holds the codebook.
        head: The codebook's group. It may be omitted if the site has a single group.
        place: The authors' `cb_at`, such as "mlp". It may be omitted if the block has codebooks at a single site.
        position: If given, an intervention with this code applies to this token only.
        slot: If given, `replace` puts the code in this slot. Slot 0 holds the most similar code.
        notes: Optional `description`, `regex`, `prec`, `recall` and `num_acts` entries, which equality ignores.

    Example:
        >>> print(kit.studies.codebook.Code(4670, layer=0, head=13))
        Code: 4670, Layer: 0, Head: 13
    """

    code: int
    layer: int
    head: int | None = None
    place: str | None = None
    position: int | None = None
    slot: int | None = None
    notes: dict[str, str | float | None] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        if unknown_keys := self.notes.keys() - _NOTE_TYPES.keys():
            raise ValueError(f"The keys of notes must be among {', '.join(_NOTE_TYPES)}, got {min(unknown_keys)!r}.")
        values = {key: getattr(self, attribute) for key, attribute in _FIELD_TO_ATTRIBUTE.items()} | self.notes
        return ", ".join(
            f"{key.title() if key in ('code', 'layer', 'head') else key}: {_format_value(value)}"
            for key, value in values.items()
            if value is not None
        )


def parse_codes(text: str) -> list[Code]:
    """Parse a list of codes in the authors' format.

    Args:
        text: One code per line, with its fields in any order and case. Blank lines and `#` comments are skipped.

    Returns:
        The codes, in order.

    Example:
        >>> [code] = kit.studies.codebook.parse_codes("layer: 2, code: 5, cb_at: mlp, description: fire, smoke")
        >>> code.code, code.place, code.notes
        (5, 'mlp', {'description': 'fire, smoke'})
    """
    return [
        _parse_line(line, f"Line {line_number} ({line[:100]!r})")
        for line_number, line in enumerate(map(str.strip, text.split("\n")), start=1)
        if line and not line.startswith("#")
    ]


def format_codes(codes: Iterable[Code]) -> str:
    """Format codes in the authors' format.

    Args:
        codes: The codes, whose notes are included.

    Returns:
        One line per code, which `parse_codes` reads back.
    """
    return "".join(f"{code}\n" for code in codes)


def read_codes(path: store.PathLike) -> list[Code]:
    """Read a text file of codes.

    Args:
        path: A file in the format of `parse_codes`.

    Returns:
        The codes, in order.
    """
    return parse_codes(read_text(resolve_file(path)))


def write_codes(path: store.PathLike, codes: Iterable[Code]) -> None:
    """Write a text file that `read_codes` reads.

    Args:
        path: The file, which is replaced atomically.
        codes: The codes, whose notes are included.
    """
    store.write_text(path, format_codes(codes))


def parse_site_name(site: str) -> tuple[int, str]:
    """Return the layer and `cb_at` by which a code refers to `site`. A site outside the blocks has layer 0."""
    match = re.search(r"\.(\d+)(?:\.|$)(.*)", site)
    layer, suffix = (int(match[1]), match[2] or site) if match else (0, site)
    return layer, next((cb_at for cb_at, name in CB_AT_TO_SITE.items() if name == suffix), suffix)


def _parse_line(line: str, location: str) -> Code:
    if not _FIELD_PATTERN.match(line):
        raise ValueError(f"{location}: expected fields like 'Code: 5, Layer: 0, Head: 13'.")
    values: dict[str, Any] = {}
    for name, quoted, unquoted in _FIELD_PATTERN.findall(line):
        if (key := name.lower()) not in _FIELD_TYPES.keys() - values.keys():
            raise ValueError(f"{location}: {name!r} is repeated, or is not one of {', '.join(_FIELD_TYPES)}.")
        try:
            text = json.loads(quoted) if quoted else unquoted
            values[key] = None if unquoted.lower() == "none" else _FIELD_TYPES[key](text)
        except ValueError:
            raise ValueError(f"{location}: {name} cannot be {quoted or unquoted!r}.") from None
    if values.get("code") is None or values.get("layer") is None:
        raise ValueError(f"{location}: a code needs both Code and Layer.")
    return Code(
        **{attribute: values[key] for key, attribute in _FIELD_TO_ATTRIBUTE.items() if key in values},
        notes={key: values[key] for key in _NOTE_TYPES if key in values},
    )


def _format_value(value: str | float) -> str:
    """Format a field's value. A string is quoted only if it would otherwise be parsed differently."""
    if not isinstance(value, str):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    is_safe = re.fullmatch(r'[^\s":,;]([^":]*[^\s":,;])?', value) and value.isprintable() and value.lower() != "none"
    return value if is_safe else json.dumps(value, ensure_ascii=not value.isprintable())
