"""Temporary changes to a model, which survive neither an interrupt nor the last thread that needs them."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Self

from torch import nn

_lock = threading.RLock()
_overrides: dict[tuple[int, str], tuple[object, set["Scope"]]] = {}  # by (id(owner), name): original value, and users


class Scope:
    """Hooks and attribute values that last until `close`. Use it as `with closing(scope), scope:`.

    A `KeyboardInterrupt` can arrive between any two statements, those of `__enter__` and `__exit__` included. So each
    undo action is recorded before its change and is idempotent, and `closing` finishes what `__exit__` could not.
    """

    def __init__(self) -> None:
        self._undo_actions: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Undo every change, the latest first."""
        while self._undo_actions:
            self._undo_actions[-1]()
            self._undo_actions.pop()

    def register_hook(
        self, module: nn.Module, hook: Callable[..., object], *, is_input: bool, prepend: bool = False
    ) -> None:
        """Register a forward hook, or with `is_input` a forward pre-hook that receives keyword arguments."""
        self._undo_actions.append(partial(_remove_hook, module, hook))
        if is_input:
            module.register_forward_pre_hook(hook, prepend=prepend, with_kwargs=True)
        else:
            module.register_forward_hook(hook, prepend=prepend)

    def register_thread_hook(self, module: nn.Module, hook: Callable[..., object], *, is_input: bool) -> None:
        """Register a hook as `register_hook` does, which fires only in the calling thread."""
        thread_id = threading.get_ident()
        self.register_hook(
            module, lambda *args: hook(*args) if threading.get_ident() == thread_id else None, is_input=is_input
        )

    def override_attribute(self, owner: object, name: str, value: object) -> None:
        """Set an attribute. Its original value returns once every scope that has set it is closed."""
        with _lock:
            self._undo_actions.append(partial(self._restore_attribute, owner, name))
            _overrides.setdefault((id(owner), name), (getattr(owner, name), set()))[1].add(self)
            setattr(owner, name, value)

    def disable_dropout(self, model: nn.Module) -> None:
        """Put each submodule in evaluation mode. One that was added later need not have the mode of `model`."""
        with _lock:
            for module in model.modules():
                if module.training or (id(module), "training") in _overrides:
                    self.override_attribute(module, "training", False)

    def _restore_attribute(self, owner: object, name: str) -> None:
        with _lock:
            if override := _overrides.get((id(owner), name)):
                original, scopes = override
                scopes.discard(self)
                if not scopes:
                    setattr(owner, name, original)
                    del _overrides[id(owner), name]


def _remove_hook(module: nn.Module, hook: Callable[..., object]) -> None:
    """Remove a hook without its handle, which is lost if the registration is interrupted."""
    for hooks in module._forward_hooks, module._forward_pre_hooks:
        for key in [key for key, registered in list(hooks.items()) if registered is hook]:
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            del hooks[key]
