"""Properties of the source that no run shows: how much of it is typed, and which way its imports point."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"


@functools.cache
def modules():
    paths = sorted((SOURCE / "pliant").rglob("*.py"))
    names = (".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return {name: ast.parse(path.read_bytes()) for name, path in zip(names, paths)}


def statements(node):
    """Every statement under `node`. Leaving out the expressions makes it several times quicker than `ast.walk`."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from statements(child)


def annotations_in(statement):
    if isinstance(statement, ast.FunctionDef):
        parameters = (node for node in ast.iter_child_nodes(statement.args) if isinstance(node, ast.arg))
        return filter(None, [statement.returns, *(parameter.annotation for parameter in parameters)])
    return [statement.annotation] if isinstance(statement, ast.AnnAssign) else []


def names_in(node):
    """The names in a type, also in one that is written as a string."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return set(re.findall(r"\w+", node.value))
    return {node.id} if isinstance(node, ast.Name) else set().union(*map(names_in, ast.iter_child_nodes(node)))


def aliases_of_any(tree):
    """The names that a module gives to types which hold `Any`."""
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Subscript | ast.BinOp | ast.Name):
            target = statement.targets[0]
        elif isinstance(statement, ast.AnnAssign) and "TypeAlias" in names_in(statement.annotation):
            target = statement.target
        else:
            continue
        if "Any" in names_in(statement.value):
            yield from names_in(target)


def test_under_a_tenth_of_the_annotations_are_any():
    """One that holds `Any` anywhere counts, and so does one that hides it behind an alias."""
    aliases = {name: set(aliases_of_any(tree)) for name, tree in modules().items()}
    vague = []
    for name, tree in modules().items():
        nodes = list(statements(tree))
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
        imported = {each.name for node in imports for each in node.names if each.name in aliases.get(node.module, ())}
        annotations = (each for node in nodes for each in annotations_in(node))
        vague += [not names_in(each).isdisjoint({"Any", "_Any", *aliases[name], *imported}) for each in annotations]
    assert sum(vague) < len(vague) / 10, f"{sum(vague)} of {len(vague)}"


def imports_of(tree, for_types_too):
    """The modules that a module imports, also inside its functions."""
    nodes = list(statements(tree))
    guards = [node for node in nodes if isinstance(node, ast.If) and names_in(node.test) == {"TYPE_CHECKING"}]
    for node in set(nodes).difference(*(() if for_types_too else (guard.body for guard in guards))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in modules() else node.module for name in names)


def expect_no_circle(package, for_types_too, as_one=()):
    sorter = graphlib.TopologicalSorter()
    for name, tree in modules().items():
        for imported in imports_of(tree, for_types_too) if f"{name}.".startswith(f"{package}.") else ():
            pair = [as_one if each in as_one else each for each in (name, imported)]
            if pair[0] != pair[1]:
                sorter.add(*pair)
    sorter.prepare()


# A tensor holds its history and its view, these hold tensors and primitives, and a primitive takes tensors. So the
# annotations of these modules name each other's classes. No other module may join them.
OBJECT_MODEL = ("batch_axes", "dispatch", "location", "primitive", "state", "storage", "tape", "tensor", "watching")


def test_core_has_no_circle_of_imports():
    expect_no_circle("pliant.core", for_types_too=False)
    expect_no_circle("pliant.core", for_types_too=True, as_one=tuple(f"pliant.core.{name}" for name in OBJECT_MODEL))


@pytest.mark.parametrize("layer", ["sizes", "scalar", "primitives", "graph", "compiler", "backends", "eager"])
def test_a_layer_has_no_circle_of_imports_even_for_annotations(layer):
    expect_no_circle(f"pliant.{layer}", for_types_too=True)
