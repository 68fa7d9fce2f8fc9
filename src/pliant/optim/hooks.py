"""Functions that run around an optimizer's methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pliant.autograd.hooks import RemovableHandle


class HookedMethod:
    """Takes the place of a method on one object, so that objects without hooks pay nothing."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.before: dict[int, Callable[..., Any]] = {}
        self.after: dict[int, Callable[..., Any]] = {}

    @classmethod
    def register(
        cls, owner: object, name: str, moment: str, hook: Callable[..., Any], prepend: bool
    ) -> RemovableHandle:
        """Add a hook "before" or "after" the method `name` of `owner`."""
        if not isinstance(vars(owner).get(name), cls):
            setattr(owner, name, cls(owner, name))
        hooks = getattr(getattr(owner, name), moment)
        earlier = list(hooks)
        handle = RemovableHandle(hooks, hook)
        for key in earlier if prepend else ():
            hooks[key] = hooks.pop(key)
        return handle

    def _call_method(self, *args: object, **kwargs: object) -> object:
        return getattr(type(self.owner), self.name)(*args, **kwargs)

    def _replacing(self, hooks: dict[int, Callable[..., Any]], value: object) -> object:
        for hook in list(hooks.values()):
            replacement = hook(self.owner, value)
            value = value if replacement is None else replacement
        return value


class HookedStep(HookedMethod):
    """`step`. Its hooks get the optimizer and the call's arguments."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        args = (self.owner, *args)
        for hook in list(self.before.values()):
            args, kwargs = hook(self.owner, args, kwargs) or (args, kwargs)
        result = self._call_method(*args, **kwargs)
        for hook in list(self.after.values()):
            hook(self.owner, args, kwargs)
        return result


class HookedSaving(HookedMethod):
    """`state_dict`. The hooks after it may replace its result."""

    def __call__(self) -> object:
        for hook in list(self.before.values()):
            hook(self.owner)
        return self._replacing(self.after, self._call_method(self.owner))


class HookedLoading(HookedMethod):
    """`load_state_dict`. The hooks before it may replace its argument."""

    def __call__(self, state_dict: dict[str, object]) -> None:
        self._call_method(self.owner, self._replacing(self.before, dict(state_dict)))
        for hook in list(self.after.values()):
            hook(self.owner)
