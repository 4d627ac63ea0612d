"""Parse a notebook's parameters cell without executing it, and convert values to the parameters' types."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kit import credentials
from kit.batch import literals

if TYPE_CHECKING:
    from pydantic import TypeAdapter

type Annotation = Any  # a class, a union or a generic alias, which have no common static type

_BUILTIN_TYPES: dict[str, Annotation] = {cls.__name__: cls for cls in (str, int, float, bool, list, dict, tuple)}
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Parameter:
    """One assignment in a parameters cell."""

    name: str
    default: object
    annotation: Annotation  # as declared, or else the type of the default
    source: str  # its lines in the cell, including comments

    def convert_value(self, value: object) -> object:
        """Return `value` with this parameter's type, or raise `ValueError`."""
        for candidate in self._generate_candidates(value):
            with suppress(ValueError):
                return self._adapter.validate_python(candidate, strict=True)
            with suppress(ValueError):
                if isinstance(candidate, list):  # neither YAML nor JSON has tuples
                    return self._adapter.validate_python(tuple(candidate), strict=True)
        credentials.check_parameters({self.name: literals.convert_nested(value, str)})  # before the value is quoted
        type_name = self.annotation.__name__ if isinstance(self.annotation, type) else self.annotation
        raise ValueError(f"Parameter {self.name!r} must be {type_name}, not {value!r:.200}.")

    @cached_property
    def _adapter(self) -> "TypeAdapter[object]":
        from pydantic import TypeAdapter

        return TypeAdapter(self.annotation)

    def _generate_candidates(self, value: object) -> Iterator[object]:
        """Yield the interpretations of `value`, best first. A string parameter keeps text such as "1984" or "no"."""
        if isinstance(value, str) and self.annotation in (str, str | None):
            is_null = isinstance(value, literals.Text) and literals.parse_text(value) is None
            yield None if is_null and self.annotation is not str else str(value)
        yield literals.convert_nested(value, literals.parse_text)
        if isinstance(value, str):
            yield literals.parse_text(value)
            yield literals.convert_nested(literals.parse_collection(value), str)
            yield str(value)
            yield _YAML_BOOLEANS.get(value.lower(), value)
            yield literals.parse_text(f"({value})")  # a tuple without its parentheses
        else:
            yield literals.convert_nested(value, str)


def parse_parameters(source: str) -> dict[str, Parameter]:
    """Return a cell's parameters by name. Raise `SyntaxError` or `ValueError` if a value is not a literal."""
    parameters = {}
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                default = ast.literal_eval(value)
                annotation = _parse_annotation(node.annotation) if isinstance(node, ast.AnnAssign) else type(default)
                if annotation is type(None):  # a default of None does not determine a type
                    annotation = Any
                lines = source.splitlines()[node.lineno - 1 : node.end_lineno]
                parameters[name] = Parameter(name, default, annotation, "\n".join(lines))
            case _:
                for child in ast.walk(node):
                    if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store) and child.id in parameters:
                        raise ValueError(f"{child.id} is reassigned, so its literal is not its value.")
    return parameters


def _parse_annotation(node: ast.expr) -> Annotation:
    """Build a type from built-in types, unions and `list[...]`. An unknown name accepts every value."""
    match node:
        case ast.Name(id=name) if name in _BUILTIN_TYPES:
            return _BUILTIN_TYPES[name]
        case ast.Constant(value=None):
            return type(None)
        case ast.BinOp(left=left, right=right):
            return _parse_annotation(left) | _parse_annotation(right)
        case ast.Subscript(value=ast.Name(id="list"), slice=item):
            return _BUILTIN_TYPES["list"][_parse_annotation(item)]
        case ast.Subscript(value=container):
            return _parse_annotation(container)
    return Any
