"""Find the torch hooks that a user has attached to a model. They expect the rows that plain transformers gives."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from kit.hooks.scope import Scope

_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These libraries' hooks record outputs or prepare weights, whatever the layout of the batch.
_LIBRARY_PREFIXES = ("kit.hooks.", "transformers.", "torch.nn.utils.", "torch.utils.", "torch.distributed.")


def has_user_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether a user's hook is attached to any of these modules, or to all modules globally."""
    return any(_find_user_hooks(modules))


def suspend_user_hooks(scope: Scope, modules: Iterable[nn.Module]) -> None:
    """Detach the user's hooks until `scope` closes. Their handles stay valid."""
    for owner, name in list(_find_user_hooks(modules)):
        library_hooks = OrderedDict(item for item in getattr(owner, name).items() if not _is_user_hook(item[1]))
        scope.override_attribute(owner, name, library_hooks)


def _find_user_hooks(modules: Iterable[nn.Module]) -> Iterator[tuple[object, str]]:
    """Yield the owner and attribute name of each hook dictionary that holds a user's hook."""
    for owner in (nn.modules.module, *modules):
        for attribute in _HOOK_ATTRIBUTES:
            name = f"_global{attribute}" if owner is nn.modules.module else attribute
            if (hooks := getattr(owner, name)) and any(map(_is_user_hook, list(hooks.values()))):
                yield owner, name


def _is_user_hook(hook: Callable[..., object]) -> bool:
    function = getattr(hook, "func", hook)  # of a functools.partial
    module_name = str(getattr(function, "__module__", None))
    return module_name == "kit.hooks.plain" or not module_name.startswith(_LIBRARY_PREFIXES)  # `apply_edits` is theirs
