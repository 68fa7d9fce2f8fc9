"""A kernel as basic blocks, and the loop that takes a wave's threads through them.

The blocks are put in an order in which every edge leads forward, but for one from the end of each loop to its start.
The threads that are furthest behind always run next. So threads whose paths part meet again as early as they can, and
all take each turn of a loop together, however LLVM has laid the code out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from pliant.testing.simulator import conversions, warps  # noqa: F401 (their rules register themselves)
from pliant.testing.simulator.decoding import PRED, U32, Reader, Scope, decode
from pliant.testing.simulator.faults import Fault
from pliant.testing.simulator.memory import NEAR_SPACING
from pliant.testing.simulator.syntax import Entry, Statement, Variable, parse_variable, statements
from pliant.testing.simulator.threads import Group, Part, Step, Wave, Whole


@dataclass(eq=False)
class Block:
    """Steps, and then a jump to the successor that `choice` picks. Without successors, threads exit."""

    steps: list[Step] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    choice: Reader | None = None
    # The registers that it sets and that other blocks may read.
    outputs: set[str] = field(default_factory=set)
    rank: int = 0

    @property
    def only_exits(self) -> bool:
        """Whether threads that come here do nothing more."""
        return not self.steps and not self.successors


class Kernel:
    """A decoded kernel. `addresses` are those of the module's global variables, and `shared` is its shared memory."""

    def __init__(self, entry: Entry, addresses: dict[str, int], shared: list[Variable]) -> None:
        self.entry = entry
        self.variables: dict[int, Variable] = {}
        self._scope = Scope(dict(addresses))
        self._labels: dict[str, Block] = {}
        self._tables: dict[str, list[Block]] = {}
        for variable in (*entry.parameters, *(variable for variable in shared if variable.name in entry.body)):
            self._declare(variable)
        start = self._current = Block(outputs=self._scope.outputs)
        self._placed = {start}
        for statement in statements(entry.body):
            try:
                self._add(statement)
            except Fault as fault:
                fault.add_note(f"at `{statement}` in the kernel {entry.name}")
                raise
        if missing := [label for label, block in self._labels.items() if block not in self._placed]:
            raise Fault("unsupported", f"the kernel {entry.name} jumps to {missing[0]}, which it does not have")
        self._blocks = _in_order(start)
        for rank, block in enumerate(self._blocks):
            block.rank = rank
            block.outputs &= self._scope.inputs

    def _declare(self, variable: Variable) -> None:
        # All arrays of dynamic shared memory are one.
        twins = [address for address, other in self.variables.items() if other.size == variable.size == 0]
        address = twins[0] if twins else (len(self.variables) + 1) * NEAR_SPACING
        self.variables[address] = variable
        self._scope.addresses[variable.name] = address

    def _labelled(self, label: str) -> Block:
        return self._labels.setdefault(label, Block())

    def _continue_in(self, block: Block, successors: list[Block], choice: Reader | None = None) -> None:
        if block in self._placed:
            raise Fault("unsupported", "a label is used twice")
        self._current.successors, self._current.choice = successors, choice
        self._current, self._scope.outputs = block, block.outputs
        self._placed.add(block)

    def _add(self, statement: Statement) -> None:
        label, guard, mnemonic, operands = statement
        if guard:
            taken, skipped = Block(), Block()
            self._continue_in(taken, [skipped, taken], self._scope.reader(guard, PRED))
            self._add(statement._replace(guard=""))
            self._continue_in(skipped, [skipped])
        elif label and operands:
            self._tables[label] = [self._labelled(name) for name in operands]
        elif label:
            self._continue_in(self._labelled(label), [self._labelled(label)])
        elif mnemonic == ".reg":
            self._scope.declare(operands[0])
        elif mnemonic in (".shared", ".local"):
            self._declare(parse_variable(mnemonic + operands[0]))
        elif mnemonic in ("ret", "exit"):
            self._continue_in(Block(), [])
        elif mnemonic in ("bra", "bra.uni"):
            self._continue_in(Block(), [self._labelled(operands[0])])
        elif mnemonic in ("brx.idx", "brx.idx.uni"):
            self._continue_in(Block(), self._tables[operands[1]], self._scope.reader(operands[0], U32))
        elif mnemonic != ".pragma":
            self._current.steps.append(decode(statement, self._scope))
            self._current.statements.append(statement)

    def run(self, wave: Wave) -> None:
        """Run a wave's threads until all have exited."""
        whole = Whole(wave, self._scope.width)
        waiting = {0: [np.nonzero(wave.is_alive)[0]]}
        while waiting:
            rank = min(waiting)
            parts = waiting.pop(rank)
            members = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
            group = whole if len(members) == len(wave.indices) else whole.part(members)
            changed: set[str] = set()
            ways = self._run_together(group, self._blocks[rank], min(waiting, default=math.inf), changed)
            for block, leaving in ways:
                if block.only_exits:
                    wave.is_alive[leaving] = False
                else:
                    waiting.setdefault(block.rank, []).append(leaving)
            if isinstance(group, Part) and not all(block.only_exits for block, _ in ways):
                group.put_back(changed)

    def _run_together(
        self, group: Group, block: Block, stop: float, changed: set[str]
    ) -> list[tuple[Block, np.ndarray]]:
        """Run a group until it splits, exits or reaches the rank `stop`. Return where its threads go next."""
        while True:
            try:
                for step in block.steps:
                    step(group)
            except Fault as fault:
                fault.add_note(self._place(block.statements[block.steps.index(step)], group.wave, fault.thread))
                raise
            changed |= block.outputs
            if not block.successors:
                return [(Block(), group.members)]
            following = block.successors[0]
            if block.choice is not None:
                choices = block.choice(group)
                if np.count_nonzero(choices != choices[0]):
                    ways = [
                        (successor, group.members[choices == way]) for way, successor in enumerate(block.successors)
                    ]
                    return [way for way in ways if len(way[1])]
                following = block.successors[int(choices[0])]
            if following.rank >= stop:
                return [(following, group.members)]
            block = following

    def _place(self, statement: Statement, wave: Wave, thread: int | None) -> str:
        place = f"at `{statement}` in the kernel {self.entry.name}, grid {wave.launch.grid}, block {wave.launch.block}"
        if thread is None:
            return place
        block, within = divmod(thread, wave.launch.slots)
        return f"{place}, for thread {within} of block {wave.blocks[block]}"


def _skipping_empty(block: Block) -> Block:
    seen = set()
    while not block.steps and len(block.successors) == 1 and block not in seen:
        seen.add(block)
        block = block.successors[0]
    return block


def _in_order(start: Block) -> list[Block]:
    """The blocks that can be reached, each loop's together, and with a new last block that leads back to its first."""
    finished: list[Block] = []
    predecessors: dict[Block, list[Block]] = {start: []}
    path = [(start, 0)]
    while path:
        block, way = path.pop()
        if way == len(block.successors):
            finished.append(block)
            continue
        successor = block.successors[way] = _skipping_empty(block.successors[way])
        path += [(block, way + 1)] if successor in predecessors else [(block, way + 1), (successor, 0)]
        predecessors.setdefault(successor, []).append(block)
    position = {block: index for index, block in enumerate(reversed(finished))}
    # A block's key is the positions of the first blocks of the loops around it, outermost first, and then its own.
    keys: dict[Block, list[int]] = {block: [] for block in position}
    for block in position:
        latches = [before for before in predecessors[block] if position[before] >= position[block]]
        if latches:
            inside, frontier = {block}, list(latches)
            while frontier:
                member = frontier.pop()
                if member not in inside and position[member] > position[block]:
                    inside.add(member)
                    frontier += predecessors[member]
            for member in inside:
                keys[member].append(position[block])
            end = Block(successors=[block])
            keys[end] = [*keys[block], len(position)]
            for latch in latches:
                latch.successors = [end if successor is block else successor for successor in latch.successors]
        keys[block].append(position[block])
    return sorted(keys, key=keys.__getitem__)
