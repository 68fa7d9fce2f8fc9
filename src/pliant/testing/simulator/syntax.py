"""PTX text to kernels, variables and instructions. Operands stay text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from pliant.testing.simulator.faults import Fault

TYPES: dict[str, np.dtype] = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:loc|file|version|target|address_size)\b.*", re.MULTILINE)
_DEFINITION = re.compile(r"(?:\.(?:visible|weak)\s+)?\.(entry|func|section)\b([^{;]*)\{")
_BRACE = re.compile(r"[{}]")
_HEADER = re.compile(r"\s*([\w$]+)\s*\(([^)]*)\)(.*)", re.DOTALL)
_VARIABLE = re.compile(r"((?:\.\w+\s*(?:\d+\s+)?)+)\s([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^}]*)\}?)?")
_STATEMENT = re.compile(
    r"[\s{}]*(?:([\w$]+):(?!:)(?:\s*\.branchtargets([^;]*);)?|(?:@(!?[\w$%]+)\s+)?([\w.:]+)([^;]*);)"
)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")


class Variable(NamedTuple):
    """Memory with a name. A `size` of 0 stands for the dynamic shared memory."""

    name: str
    space: str
    size: int
    alignment: int
    initial: bytes = b""


class Statement(NamedTuple):
    """An instruction, a declaration, or a label. The operands of a label are the table of labels that it names."""

    label: str
    guard: str
    mnemonic: str
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.mnemonic} {', '.join(self.operands)}"


class Entry(NamedTuple):
    """A kernel. `directives` has the numbers after `.maxntid` and the like."""

    name: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: str


def parse_module(text: str) -> tuple[dict[str, Entry], list[Variable]]:
    """The kernels of a module, and the variables outside them."""
    text = _COMMENT.sub("", text)
    entries, outside, position = {}, [], 0
    while definition := _DEFINITION.search(text, position):
        outside.append(text[position : definition.start()])
        position = _closing(text, definition.end())
        if definition[1] == "entry":
            entry = _entry(definition[2], text[definition.end() : position - 1])
            entries[entry.name] = entry
    declarations = "".join([*outside, text[position:]]).split(";")
    return entries, [parse_variable(declaration) for declaration in declarations if declaration.strip()]


def _closing(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise Fault("unsupported", "a brace is never closed")


def _entry(header: str, body: str) -> Entry:
    match = _HEADER.fullmatch(header)
    if match is None:
        raise Fault("unsupported", f"cannot read `.entry{header}`")
    # The alignment after `.ptr` is that of what is pointed to.
    listed = re.sub(r"\.ptr\s*(\.(global|shared|const|local)\s*)?(\.align\s+\d+)?", "", match[2])
    parameters = [parse_variable(parameter) for parameter in listed.split(",") if parameter.strip()]
    found = re.findall(r"\.(\w+)\s+([\d,\s]+)", match[3])
    return Entry(match[1], parameters, {name: tuple(map(int, numbers.split(","))) for name, numbers in found}, body)


def parse_variable(text: str) -> Variable:
    """Read a declaration such as `.shared .align 16 .b8 tile[512]`."""
    match = _VARIABLE.fullmatch(text.strip())
    words = match[1].replace(".", " ").split() if match else []
    spaces = [word for word in words if word in ("global", "const", "shared", "local", "param")]
    if match is None or not spaces or words[-1] not in TYPES or ("extern" in words and spaces != ["shared"]):
        raise Fault("unsupported", f"cannot read the declaration `{' '.join(text.split())}`")
    dtype = TYPES[words[-1]]
    alignment = int(words[words.index("align") + 1]) if "align" in words else dtype.itemsize
    count = 1 if match[3] is None else int(match[3] or 0)
    initial = b"".join(literal(item.strip(), dtype).tobytes() for item in (match[4] or "").split(",") if item.strip())
    return Variable(match[2], spaces[0], count * dtype.itemsize, alignment, initial)


def statements(body: str) -> Iterator[Statement]:
    """The statements of a kernel in order. Braces are dropped, so a later declaration of a name replaces an earlier."""
    position = 0
    while match := _STATEMENT.match(body, position):
        position = match.end()
        label, targets, guard, mnemonic, rest = match.groups("")
        operands = [rest] if mnemonic.startswith(".") else _OPERAND.findall("".join((targets + rest).split()))
        yield Statement(label, guard, mnemonic, operands)
    if body[position:].strip("{} \t\r\n"):
        raise Fault("unsupported", f"cannot read `{body[position:].split(';')[0].strip()}`")


def literal(text: str, dtype: np.dtype) -> np.ndarray:
    """A constant operand, as an array of one element."""
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            value = np.frombuffer(bytes.fromhex(text[2:])[::-1], "f4" if text[1] in "fF" else "f8")
            return value.view(dtype) if dtype.kind in "iu" else value.astype(dtype)
        if "." in text:
            return np.array([float(text)], dtype)
        number = int(text.removesuffix("U"), 0)
    except ValueError:
        raise Fault("unsupported", f"`{text}` is no register, variable or constant") from None
    if dtype.kind == "b":
        return np.array([number != 0])
    return np.array([number % 256**dtype.itemsize], UNSIGNED[dtype.itemsize]).view(dtype)
