"""Route the calls to transformers' attention function through wrappers, in the calling context alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial, reduce

from torch import Tensor
from transformers import AttentionInterface

from kit.hooks.scope import Scope

# Takes (module, query, key, value, mask, **kwargs), with [rows, heads, tokens, d_head] states after any rotary
# embedding. Returns the output [rows, queries, heads, d_head], and the pattern if it computes one.
type AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]
type AttentionWrapper = AttentionFunction  # takes the function that it wraps as an additional first argument

_get_interface = AttentionInterface.get_interface
_active_wrappers: ContextVar[Sequence[AttentionWrapper]] = ContextVar("active_wrappers", default=())


@contextmanager
def use_attention_wrappers(wrappers: Sequence[AttentionWrapper]) -> Iterator[None]:
    """Replace the active wrappers. The last one is outermost."""
    context_token = _active_wrappers.set(wrappers)
    try:
        with closing(Scope()) as scope, scope:
            if wrappers:
                scope.override_attribute(AttentionInterface, "get_interface", _get_wrapped_interface)
            yield
    finally:
        _active_wrappers.reset(context_token)


def _get_wrapped_interface(interface: AttentionInterface, *args: object, **kwargs: object) -> AttentionFunction:
    attend: AttentionFunction = _get_interface(interface, *args, **kwargs)
    return reduce(lambda inner, wrapper: partial(wrapper, inner), _active_wrappers.get(), attend)
