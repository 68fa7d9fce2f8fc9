"""What `load` gives for an object that it will not make."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, KeysView
from typing import Any, NoReturn

from pliant.core.tensor import Tensor


class Placeholder:
    """Stands for an object of a class that `load` does not know, and holds what the file says about it.

    `class_name` is that of the class, or of the function that would have made the object from `arguments`. Those are
    `None` if the file holds the class itself. The object's attributes are in `saved_state`, and what it contained is
    in `entries` for a mapping and in `elements` for a list. They can be read as usual, with `.name` and `[key]`.
    """

    __slots__ = ("arguments", "class_name", "elements", "entries", "saved_state")

    def __init__(self, class_name: str, arguments: tuple[object, ...] | None = None) -> None:
        self.class_name = class_name
        self.arguments = arguments
        self.saved_state: object = None
        self.entries: dict[Hashable, object] = {}
        self.elements: list[object] = []

    def _attributes(self) -> dict[Hashable, Any]:
        match self.saved_state:
            case dict(attributes):
                return attributes
            case (dict() | None as attributes, dict(slots)):
                return (attributes or {}) | slots
        return {}

    def __getattr__(self, name: str) -> Any:
        # Python and its libraries find protocols under special names, which a file must not supply.
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        attributes = self._attributes()
        registries = (attributes.get(registry) for registry in ("_parameters", "_buffers", "_modules"))
        for names in (attributes, self.entries, *registries):
            if isinstance(names, dict) and name in names:
                return names[name]
        raise AttributeError(f"{self!r} has no attribute {name!r}; it holds only the data that was saved")

    def __getitem__(self, key: Any) -> Any:
        return self.elements[key] if self.elements else self.entries[key]

    def __iter__(self) -> Iterator[object]:
        return iter(self.elements or self.entries)

    def keys(self) -> KeysView[Hashable]:
        """The keys of a mapping, so that `dict(placeholder)` gives its entries."""
        return self.entries.keys()

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers of a module, by dotted name."""
        attributes = self._attributes()
        if not isinstance(attributes.get("_modules"), dict):
            raise TypeError(f"state_dict: {self!r} was not saved as a module; its data is in .saved_state")
        tensors = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
        skipped = attributes.get("_non_persistent_buffers_set", ())
        state = OrderedDict(
            (name, tensor.detach() if isinstance(tensor, Tensor) else tensor)
            for name, tensor in tensors.items()
            if tensor is not None and name not in skipped
        )
        for prefix, module in attributes["_modules"].items():
            if module is not None:
                state.update((f"{prefix}.{name}", tensor) for name, tensor in module.state_dict().items())
        return state

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"{self!r} has no code, since load runs none from a file; if it is a model, make one from its source, and "
            "give that the placeholder's state_dict()"
        )

    def __repr__(self) -> str:
        return f"<placeholder for {self.class_name[:200]!r}>"
