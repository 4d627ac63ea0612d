"""Parse values from the command line and from YAML by Python's rules, under which `no`, `010` and `12:30` are text."""

import ast
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml

_MAX_FILE_BYTES = 10**6
_MAX_EXPANDED_SIZE = 2 * _MAX_FILE_BYTES  # in nodes and characters, with every alias replaced by its target
_CONSTANTS = {"true": True, "false": False, "null": None}
_NULL_TAG = "tag:yaml.org,2002:null"
_UNQUOTED_TAG = "!unquoted"


class Text(str):
    """A command-line argument or an unquoted YAML scalar, whose type is not known until it is given to a parameter."""


class _Loader(yaml.SafeLoader):
    """Loads each unquoted scalar other than null and the merge key as `Text`."""

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:  # type: ignore[override]
        tag = super().resolve(kind, value, implicit)
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        return _UNQUOTED_TAG if is_unquoted and tag not in (_NULL_TAG, "tag:yaml.org,2002:merge") else tag

    def construct_document(self, node: yaml.Node) -> object:
        pending, size = [node], 0
        while pending:
            children = _list_children(child := pending.pop())
            size += 1 + len(child.value)
            if size > _MAX_EXPANDED_SIZE:
                raise yaml.MarkedYAMLError(problem="its aliases expand past the limit of 1 MB")
            pending += children
        return super().construct_document(node)


_Loader.add_constructor(_UNQUOTED_TAG, lambda loader, node: Text(node.value))


def read_yaml(path: Path) -> object:
    """Load a grid or a file of presets. Errors cite the line but do not quote it, since it may contain a key."""
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes, past the limit of 1 MB.")
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        line = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        raise ValueError(f"{path.name} is not valid YAML: {line}{getattr(error, 'problem', error)}.") from None


def parse_text(text: str) -> object:
    """Parse a Python literal, `true`, `false`, `null` or a YAML collection. Return other text unchanged."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not re.match(r"[-+]?0\d|[^\s'\"(\[{].*,", text):  # Python would read "00" as 0, and "1,000" as (1, 0)
            return ast.literal_eval(text)
    return _CONSTANTS.get(text.lower(), convert_nested(parse_collection(text), parse_text))


def parse_collection(text: str) -> object:
    """Parse `[unquoted, words]` or `{name: word}` into a collection of `Text`. Return other text unchanged."""
    with suppress(yaml.YAMLError, RecursionError):
        if text.startswith(("[", "{")):
            return yaml.load(text, _Loader)
    return str(text)


def convert_nested(value: object, convert_text: Callable[[Text], object]) -> object:
    """Return `value` in built-in types: apply `convert_text` to each `Text`, and unwrap paths and NumPy values."""
    if isinstance(value, dict):
        return {convert_nested(key, convert_text): convert_nested(item, convert_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(convert_nested(item, convert_text) for item in value)
    if isinstance(value, Text):
        return convert_text(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    """Return the nodes in a collection, or raise `YAMLError` where YAML's reading is probably unintended."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if node.flow_style and item.tag == _UNQUOTED_TAG and re.fullmatch(r"\([^)]*", item.value):
                raise _build_error(item, "YAML splits a tuple at its commas, so use square brackets or quotes")
        return list(node.value)
    if not isinstance(node, yaml.MappingNode):
        return []
    names = set()
    for key, item in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value in names:
            raise _build_error(key, f"{key.value!r} is listed twice")
        if node.flow_style and item.tag == _NULL_TAG and not item.value:
            raise _build_error(key, "a name has no value; put a colon and a space after each name")
        names.add(key.value if isinstance(key, yaml.ScalarNode) else None)
    return [child for pair in node.value for child in pair]


def _build_error(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
