"""What Pliant's public API is, as lines of text, and whether a pinned line still holds."""

from __future__ import annotations

import ast
import enum
import functools
import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from pliant._aliases import ALIASES

Parameter = inspect.Parameter
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# Special methods that say how Python stores an object, rather than what a user can do with it.
_MACHINERY = {"__init__", "__new__", "__getattr__", "__setattr__", "__delattr__", "__init_subclass__", "__dir__"}
_MACHINERY |= {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__replace__"}
_MACHINERY |= {"__annotate__", "__annotate_func__"}
ALIASED_PATHS = [f"pliant.{path}" for path in ALIASES]


def _exported_modules(path: str) -> Iterator[tuple[str, ModuleType]]:
    module = importlib.import_module(path)
    yield path, module
    for name, value in entries(module).items():
        if inspect.ismodule(value):
            yield from _exported_modules(f"{path}.{name}")


@functools.cache
def public_modules() -> dict[str, ModuleType]:
    """Every module that a chain of `__all__` lists leads to, from `pliant` or from one of PyTorch's paths.

    A module with several paths is listed under the first. Layers and the like are listed under their package.
    """
    repeated = tuple(f"pliant.{prefix}" for prefix in ("_", "distributions.", "nn.modules.", "nn.utils.", "optim."))
    roots = ["pliant", *(path for path in ALIASED_PATHS if not path.startswith(repeated))]
    paths: dict[ModuleType, str] = {}
    for root in roots:
        for path, module in _exported_modules(root):
            paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def is_ours(value: Any) -> bool:
    """Whether Pliant defines a module, class or function."""
    return getattr(value, "__module__", value.__name__).partition(".")[0] == "pliant"


def summary(value: Any) -> str:
    """The first paragraph of the docstring of a module, class, function or property, on one line."""
    # From Python 3.14 on a partial counts as a routine, but its docstring is that of its class.
    is_routine = inspect.isroutine(value) and not isinstance(value, functools.partial)
    is_documented = inspect.ismodule(value) or inspect.isclass(value) or is_routine
    text = (value.__doc__ or "") if is_documented or isinstance(value, property) else ""
    return " ".join(inspect.cleandoc(text).split("\n\n")[0].split())


class Source(str):
    """Text that a signature shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def is_literal(value: Any) -> bool:
    """Whether the `repr` of a value is a Python literal."""
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return False
    return True


def _default(value: Any) -> Any:
    """A default as a literal or a dotted name, which are the same in every process. Failing both, as `...`."""
    if value is Parameter.empty or is_literal(value):
        return value
    name = getattr(value, "__name__", str(value))
    return Source(name if all(part.isidentifier() for part in name.split(".")) else "...")


def _internal(owner: type) -> set[str]:
    """What a class or its bases list in `_internal`: names that look public, but are for Pliant's own use."""
    return {name for base in owner.__mro__ for name in vars(base).get("_internal", ())}


def signature(value: Any) -> inspect.Signature | None:
    """The parameters of a function or of a class's constructor, without annotations. `None` for anything else."""
    if inspect.isclass(value):
        function = next(filter(inspect.isfunction, (type(value).__call__, value.__init__, value.__new__)), None)
        if function is None or issubclass(value, enum.Enum) or "__init__" in _internal(value):
            return None
        parameters = list(inspect.signature(function).parameters.values())[1:]
    elif inspect.ismethod(value) or (callable(value) and inspect.isfunction(inspect.unwrap(value))):
        parameters = list(inspect.signature(value).parameters.values())
    else:
        return None
    return inspect.Signature([x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters])


def member_signature(owner: type, name: str) -> inspect.Signature | None:
    """The parameters of a method, without the instance."""
    found = signature(getattr(owner, name))
    if found is None or not inspect.isfunction(inspect.getattr_static(owner, name)):
        return found
    parameters = list(found.parameters.values())
    return found.replace(parameters=parameters[1:] if parameters and parameters[0].kind in _POSITIONAL else parameters)


def members(owner: type, public_classes: set[type]) -> list[str]:
    """The public attributes that a class has from Pliant, and not through another public class."""
    inherited = {base for other in owner.__mro__[1:] if other in public_classes for base in other.__mro__}
    names = set()
    for base in set(owner.__mro__) - inherited:
        for name, member in vars(base).items() if is_ours(base) else ():
            is_special = name.endswith("__") and inspect.isfunction(member) and name not in _MACHINERY
            if is_special or not name.startswith("_"):
                names.add(name)
    return sorted(names - _internal(owner))


@functools.cache
def entries(module: ModuleType) -> dict[str, Any]:
    """The public names of a module, with their values."""
    return {name: getattr(module, name) for name in sorted(module.__all__)}


def public_classes() -> set[type]:
    """Every class that a public module exports."""
    return {
        value for module in public_modules().values() for value in entries(module).values() if inspect.isclass(value)
    }


def pinned_lines() -> list[str]:
    """One line for each public name: its path, and its parameters if it has any."""
    classes, lines = public_classes(), []
    for path, module in public_modules().items():
        for name, value in entries(module).items():
            lines.append(f"{path}.{name}{signature(value) or ''}")
            for member in members(value, classes) if inspect.isclass(value) else ():
                lines.append(f"{path}.{name}.{member}{member_signature(value, member) or ''}")
    return lines + [path for path in ALIASED_PATHS if path not in lines]


def _parsed(text: str) -> inspect.Signature:
    """The parameters in `text`, with the source of each default in place of its value."""
    tree = ast.parse(f"def function{text}: pass")
    arguments = tree.body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    namespace: dict[str, Any] = {}
    exec(ast.unparse(tree), namespace)
    return inspect.signature(namespace["function"])


def incompatibility(old: str, new: str) -> str | None:
    """Why some call that fits the parameters `old` fails with `new` or means something else, if one does."""
    before, after = (list(_parsed(text).parameters.values()) for text in (old, new))
    matched = set()
    for position, parameter in enumerate(before):
        if parameter.kind in _POSITIONAL:
            candidates = [x for x in after[position : position + 1] if x.kind in _POSITIONAL]
        else:
            candidates = [x for x in after if (x.kind == parameter.kind) or parameter.kind not in _VARIADIC]
        if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
            candidates = [x for x in candidates if x.name == parameter.name and x.kind in by_name]
        if not candidates:
            return f"{parameter.name} has gone or moved"
        if parameter.default is not Parameter.empty and candidates[0].default != parameter.default:
            return f"the default of {parameter.name} has changed"
        if parameter.kind is Parameter.VAR_POSITIONAL and after.index(candidates[0]) != position:
            return f"{parameter.name} has gone or moved"
        matched.add(candidates[0].name)
    required = (x.name for x in after if x.default is x.empty and x.kind not in _VARIADIC and x.name not in matched)
    return next((f"{name} is new and has no default" for name in required), None)


def _present_signature(path: str) -> inspect.Signature | None:
    """The parameters of a public name. It raises `LookupError` for any other. A member may have moved to a base."""
    if path in ALIASED_PATHS:
        return None
    modules = public_modules()
    home, _, name = path.rpartition(".")
    if home in modules:
        return signature(entries(modules[home])[name])
    module, _, class_name = home.rpartition(".")
    owner = entries(modules[module])[class_name]
    if not inspect.isclass(owner) or not hasattr(owner, name) or name in _internal(owner):
        raise LookupError(path)
    return member_signature(owner, name)


def _break(line: str) -> str | None:
    path, bracket, parameters = line.partition("(")
    try:
        current = _present_signature(path)
    except LookupError:
        return f"{path} has gone"
    if not bracket or str(current) == bracket + parameters:
        return None
    reason = "it cannot be called" if current is None else incompatibility(bracket + parameters, str(current))
    return reason and f"{path}: {reason}"


def breaks(lines: list[str]) -> list[str]:
    """How today's API fails programs that were written against the pinned `lines`."""
    return [reason for line in lines if (reason := _break(line))]
