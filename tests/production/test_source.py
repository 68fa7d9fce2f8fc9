"""Properties of the source that no run shows: how much of it is typed, and which way its imports point."""

import ast
import functools
import re
from pathlib import Path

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
