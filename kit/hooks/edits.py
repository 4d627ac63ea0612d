"""Edits are values that hold sites, positions and an operation. Nothing stays attached to the model."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kit import store
from kit.hooks.edit_files import read_edit_fields, write_edit_fields
from kit.hooks.positions import At

type Sites = str | Sequence[str]
type Heads = int | Sequence[int] | Sequence[Sequence[int] | None] | None  # a nested list has an entry per row
type Edits = Edit | Iterable[Edit]
type Value = ArrayLike | Mapping[str, ArrayLike]  # a mapping has an entry for each site


class TokenMetadata(NamedTuple):
    """The rows and positions of the tokens that `Edit.apply` receives.

    Attributes:
        rows: The index of each token's prompt [tokens].
        positions: Each token's position in its sequence [tokens].
    """

    rows: Tensor
    positions: Tensor


class Edit:
    """An edit changes the activations at some sites and positions. Subclasses define `apply`.

    Args:
        site: A site's name, or several names to apply the same edit at each.
        value: The operand. A number, or an array of one activation's shape, applies to all rows. With one more
            leading dimension it is per row, and a list with one [positions, ...] tensor per row is per position.
            A dict, such as `read` returns, has one of these for each site.
        at: The positions to edit. The default is all of them, generated ones included.
        heads: At a site with heads, the head or heads to edit, or a list of heads for each row. The default is all.

    Attributes:
        deterministic: Equal inputs give equal outputs in any row, so rows with equal edits may share computation.
        pure: `apply` ignores `tokens` and modifies none of its arguments, so they need not be copied or rebuilt for
            each decode step. A subclass does not inherit this attribute.
        position_selectors: Further sets of positions, for an operation that treats some of its tokens differently.
            See `build_operands`.
    """

    deterministic = pure = False
    position_selectors: Sequence[At] = ()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.pure = vars(cls).get("pure", False)

    def __init__(self, site: Sites, value: Value | None = None, *, at: At = None, heads: Heads = None) -> None:
        self.sites = [site] if isinstance(site, str) else list(site)
        self.value, self.at, self.heads = value, at, heads
        if not self.sites:
            raise ValueError(f"An edit needs at least one site, got site={site!r}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.sites)})"

    def apply(self, x: Tensor, value: Any, tokens: TokenMetadata) -> Tensor:
        """Compute the new activations of the selected tokens.

        Args:
            x: Their activations [tokens, d], or [tokens, heads, d_head] at a site with heads.
            value: Their operands, which broadcast against `x`; or their rows of the tables from `build_operands`.
            tokens: Their rows and positions.

        Returns:
            A tensor of the shape of `x`.
        """
        raise NotImplementedError

    def build_operands(self, combinations: Sequence[tuple[int, ...]]) -> dict[str, Tensor]:
        """Build the operands of an edit that has `position_selectors`.

        Args:
            combinations: Each set of indices into `position_selectors` whose selectors together cover some token.

        Returns:
            Named tables [combinations, ...]. `apply` receives each token's row of every table as its `value`.
        """
        raise NotImplementedError

    def move_to(self, device: torch.device) -> Self:
        """Return an equal edit whose tensors, apart from `value`, are on a device.

        Args:
            device: The device of the activations that the edit is about to receive.
        """
        return self

    def save(self, path: store.PathLike) -> None:
        """Write an `Add`, a `Replace` or a `ProjectOut`, with its sites, positions and heads, for `load_edit`.

        Args:
            path: The safetensors file, which is replaced if it exists.
        """
        if type(self) not in _SAVABLE_CLASSES.values():
            raise TypeError(
                f"{self} cannot be saved, because its operation is a Python function, and a file holds only data. "
                f"The edits that can are {', '.join(_SAVABLE_CLASSES)}."
            )
        write_edit_fields(path, {"class": type(self).__name__} | vars(self))


class Add(Edit):
    """An edit that adds `value` to the activations.

    Args:
        site: A site's name, or several names to apply the same edit at each.
        value: A number or an activation for all rows, one per row, or one per position, as in `Edit`.
        at: The positions to edit. The default is all of them, generated ones included.
        heads: At a site with heads, the head or heads to edit, or a list of heads for each row. The default is all.

    Example:
        >>> site = "blocks.8.hook_resid_post"
        >>> change = lm.read("Hello", site, edits=kit.hooks.Add(site, 2.0)) - lm.read("Hello", site)
        >>> round(float(change.mean()), 2)
        2.0
    """

    deterministic = pure = True

    def apply(self, x: Tensor, value: Tensor, tokens: TokenMetadata) -> Tensor:
        """Return the sum of `x` and `value`. `tokens` is unused."""
        return x + value


class Replace(Edit):
    """An edit that overwrites the activations with `value`, so 0 is an ablation.

    Args:
        site: A site's name, or several names to apply the same edit at each.
        value: A number or an activation for all rows, one per row, or one per position, as in `Edit`.
        at: The positions to edit. The default is all of them, generated ones included.
        heads: At a site with heads, the head or heads to edit, or a list of heads for each row. The default is all.

    Example:
        >>> site = "blocks.3.attn.hook_z"
        >>> z = lm.read("Hello", site, edits=kit.hooks.Replace(site, 0, heads=[0, 2]))
        >>> z[0, :3].any(dim=-1).tolist()
        [False, True, False]
    """

    deterministic = pure = True

    def apply(self, x: Tensor, value: Tensor, tokens: TokenMetadata) -> Tensor:
        """Return `value`, broadcast to the shape of `x`. `tokens` is unused."""
        return value.expand_as(x).clone()


class ProjectOut(Edit):
    """An edit that removes the component of the activations along a direction or within a subspace.

    Args:
        site: A site's name, or several names to apply the same edit at each.
        direction: A vector [d] of any length, or one per row [n, d].
        basis: Vectors [k, d] that span a subspace, in place of `direction`. They need not be independent.
        at: The positions to edit. The default is all of them, generated ones included.
        heads: At a site with heads, the head or heads to edit, or a list of heads for each row. The default is all.
    """

    deterministic = pure = True

    def __init__(
        self,
        site: Sites,
        direction: ArrayLike | None = None,
        *,
        basis: ArrayLike | None = None,
        at: At = None,
        heads: Heads = None,
    ) -> None:
        if (direction is None) == (basis is None):
            raise ValueError("ProjectOut takes either a direction or basis=[k, d].")
        super().__init__(site, direction, at=at, heads=heads)
        self.basis = None  # orthonormal [rank, d]
        if basis is not None:
            vectors = convert_to_tensor(basis).flatten(1).cpu().double()  # on the CPU, since MPS has no float64
            unit_vectors = torch.nn.functional.normalize(vectors, dim=1)
            _, singular_values, right_vectors = torch.linalg.svd(unit_vectors, full_matrices=False)
            self.basis = right_vectors[singular_values > 1e-6 * singular_values[0]].float()

    def apply(self, x: Tensor, value: Tensor, tokens: TokenMetadata) -> Tensor:
        """Return `x` minus its projection onto the direction `value` or onto the basis. `tokens` is unused."""
        flat = x.flatten(1).float()  # [tokens, d]
        if self.basis is None:
            unit = torch.nn.functional.normalize(value.expand_as(x).flatten(1), dim=1)
            return (flat - (flat * unit).sum(1, keepdim=True) * unit).view_as(x)
        if self.basis.shape[1] != flat.shape[1]:
            raise ValueError(f"{self}: the basis has width {self.basis.shape[1]}, and the site {flat.shape[1]}.")
        return (flat - flat @ self.basis.T @ self.basis).view_as(x)

    def move_to(self, device: torch.device) -> Self:
        """Return a copy whose basis is on `device`."""
        moved = copy.copy(self)
        moved.basis = None if self.basis is None else self.basis.to(device)
        return moved


class Apply(Edit):
    """An edit that passes the activations through any function or `nn.Module`.

    Args:
        site: A site's name, or several names to apply the same edit at each.
        function: It is called as `function(x)`, or as `function(x, value)` if there is a `value`. It must treat each
            token independently, since which tokens arrive together depends on batching.
        value: An operand for all rows, per row or per position, as in `Edit`.
        deterministic: Declare that `function` is not random, so that equal rows can share the computation after it.
        at: The positions to edit. The default is all of them, generated ones included.
        heads: At a site with heads, the head or heads to edit, or a list of heads for each row. The default is all.
    """

    def __init__(
        self,
        site: Sites,
        function: Callable[..., Tensor],
        *,
        value: Value | None = None,
        deterministic: bool = False,
        at: At = None,
        heads: Heads = None,
    ) -> None:
        super().__init__(site, value, at=at, heads=heads)
        self.function, self.deterministic = function, deterministic

    def apply(self, x: Tensor, value: Tensor | None, tokens: TokenMetadata) -> Tensor:
        """Return `function` of `x`, and of `value` if there is one. `tokens` is unused."""
        return self.function(x) if value is None else self.function(x, value)


_SAVABLE_CLASSES = {edit_class.__name__: edit_class for edit_class in (Add, Replace, ProjectOut)}


def load_edit(path: store.PathLike) -> Edit:
    """Read an edit from a file. Nothing is unpickled.

    Args:
        path: A file that `Edit.save` wrote.

    Returns:
        An equal edit, whose arrays are tensors on the CPU.

    Example:
        >>> kit.hooks.Replace("blocks.3.attn.hook_z", 0, heads=[2, 5]).save("ablation.safetensors")
        >>> kit.hooks.load_edit("ablation.safetensors").heads
        [2, 5]
    """
    fields = read_edit_fields(path)
    edit = object.__new__(_SAVABLE_CLASSES[fields.pop("class")])  # the constructor would orthonormalise a basis again
    vars(edit).update(fields)
    return edit


def list_edits(edits: Edits) -> list[Edit]:
    """Return the edits as a list. A single edit is a list of one."""
    return list(edits) if isinstance(edits, Iterable) else [edits]


def convert_to_tensor(value: ArrayLike) -> Tensor:
    """Return a float32 tensor from a number, an array, a tensor or a list of those. Gradients are preserved."""
    if isinstance(value, Tensor):
        return value.float()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return torch.stack([convert_to_tensor(item) for item in value])
    return torch.tensor(np.array(value, dtype=np.float32))
