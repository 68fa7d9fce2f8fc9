"""The rules of loads, stores and atomic updates, and the checks that each of them passes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

import numpy as np

from pliant.testing.simulator.decoding import Mnemonic, Scope, elements, instruction, split_address
from pliant.testing.simulator.faults import Fault, Kind
from pliant.testing.simulator.memory import Region, base_of
from pliant.testing.simulator.races import History, Use, owner_of
from pliant.testing.simulator.syntax import TYPES, UNSIGNED
from pliant.testing.simulator.threads import BLOCK, STAMP, Group, Step

_DATA_TYPES = [name for name in TYPES if name != "pred"]
_CACHE_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_first", "L1::evict_last", "L1::no_allocate")
_SCOPES = ("cta", "gpu", "sys")


class Access:
    """Threads that each use `count` elements of `dtype` in one region. `indices` are in units of that much."""

    def __init__(self, group: Group, region: Region, offsets: np.ndarray, dtype: np.dtype, count: int) -> None:
        self.group, self.region, self.offsets = group, region, offsets
        self.width = width = dtype.itemsize * count
        if width > 1 and np.count_nonzero(offsets & (width - 1)):
            raise self.fault("misaligned", offsets % width, "an access")
        self.data, self.unset = region.views(dtype, count)
        self.indices = offsets >> width.bit_length() - 1
        if region.space in ("shared", "local"):
            copies = group[BLOCK] if region.space == "shared" else group.members
            self.indices = self.indices + copies * (region.stride // width)

    def fault(self, kind: Kind, blamed: np.ndarray, what: str, remark: str = "") -> Fault:
        """The fault of the first thread for which `blamed` is not zero."""
        position = int(np.nonzero(blamed)[0][0])
        offset = self.group.spread(self.offsets)[position]
        detail = f"{what} of {self.width} bytes at offset {offset} of {self.region}{remark}"
        return Fault(kind, detail, int(self.group.members[position]))

    def read(self) -> np.ndarray:
        """The elements, a row for each thread, all of which must have been set."""
        if not self.region.is_full:
            unset = self.unset.take(self.indices, axis=0)
            if np.count_nonzero(unset):
                raise self.fault("uninitialised", unset, "a read")
        return self.data.take(self.indices, axis=0)

    def note(self, use: Use, changes: np.ndarray | None = None) -> None:
        """Count the access, and see that it is ordered with the others. `changes` are the writes of a new value."""
        region, group = self.region, self.group
        launch = group.wave.launch
        if use != "read" and region.space in ("const", "param"):
            raise self.fault("misuse", self.group.members + 1, f"a {use}")
        if region.space not in ("global", "shared"):
            return
        if launch.traffic is not None:
            launch.traffic.count(region, group.members, self.indices, self.width, use != "read")
        stamps = group[STAMP]
        for other, history in region.histories.items():
            if (other != use or use == "write") and (
                rivals := history.rivals(self.indices, self.width, stamps)
            ) is not None:
                # Any number of threads may set a flag to one value.
                rivals = rivals * changes if changes is not None and other == "write" else rivals
                if np.count_nonzero(rivals):
                    rival = owner_of(int(rivals[rivals != 0][0]))
                    raise self.fault("race", rivals, f"a {use}", f", with no barrier since a {other} by {rival}")
        if use not in region.histories:
            region.histories[use] = History(len(region.data))
            if region.space == "global":
                launch.used.add(region)
        region.histories[use].add(self.indices, self.width, stamps)


def _accesses(
    group: Group, addresses: np.ndarray, space: str, dtype: np.dtype, count: int
) -> Iterator[tuple[np.ndarray | slice, Access]]:
    """An access for each region that the addresses are in, with the positions of its threads. Mostly there is one."""
    base, width = base_of(int(addresses[0])), dtype.itemsize * count
    region, offsets = group.wave.region(base), addresses - base
    farthest = int(offsets.argmax())
    if region is not None and int(offsets[farthest]) + width <= region.size:
        if space and space != region.space:
            raise Fault("misuse", f"an access to {space} memory that points into {region}", int(group.members[0]))
        yield slice(None), Access(group, region, offsets.view(np.int64), dtype, count)
        return
    bases = np.array([base_of(address) for address in addresses.tolist()], np.uint64)
    if np.count_nonzero(bases != base):
        for each in np.unique(bases):
            (positions,) = np.nonzero(bases == each)
            for _, access in _accesses(group.part(positions), addresses[positions], space, dtype, count):
                yield positions, access
        return
    address = int(addresses[farthest])
    place = f"offset {address - base} of {region}" if region else f"{address:#x}, which is in no live allocation"
    raise Fault("out of bounds", f"an access of {width} bytes at {place}", int(group.members[farthest]))


def load(group: Group, addresses: np.ndarray, space: str, dtype: np.dtype, count: int) -> np.ndarray:
    """`count` elements from each address, in a row."""
    result = None
    for positions, access in _accesses(group, addresses, space, dtype, count):
        access.note("read")
        if isinstance(positions, slice):
            return access.read()
        result = np.empty((len(addresses), count), dtype) if result is None else result
        result[positions] = access.read()
    assert result is not None
    return result


def _store(group: Group, addresses: np.ndarray, space: str, values: np.ndarray) -> None:
    for positions, access in _accesses(group, addresses, space, values.dtype, values.shape[1]):
        indices, rows = access.group.spread(access.indices), values[positions]
        changes = None
        if "write" in access.region.histories:
            differs = access.data.take(indices, axis=0) != rows
            changes = differs[:, 0] if rows.shape[1] == 1 else differs.any(axis=1)
        access.note("write", changes)
        access.data[indices] = rows
        lost = access.data.take(indices, axis=0) != rows
        if np.count_nonzero(lost):
            raise access.fault("race", lost, "a write", ", where another thread writes another value at once")
        if not access.region.is_full:
            access.unset[indices] = 0


def _space(mnemonic: Mnemonic) -> str:
    return mnemonic.take("global", "shared", "shared::cta", "local", "const", "param").removesuffix("::cta")


def _layout(mnemonic: Mnemonic, operand: str) -> tuple[str, np.dtype, list[str]]:
    """The space of a load or a store, the type of its elements, and the operands that hold those."""
    mnemonic.take("weak", "volatile")
    mnemonic.take(*_CACHE_HINTS)
    dtype, names = TYPES[mnemonic.need(*_DATA_TYPES)], elements(operand)
    if len(names) != int(mnemonic.take("v2", "v4")[1:] or 1) or len(names) * dtype.itemsize > 16:
        mnemonic.refuse()
    return _space(mnemonic), dtype, names


@instruction("ld")
def _load(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    space, dtype, names = _layout(mnemonic, operands[0])
    # Nothing may write what such a load reads. The search for races finds that, unless the writer is the reader.
    mnemonic.take("nc")
    address, (base, offset) = scope.address(operands[1]), split_address(operands[1])
    writers, bits = [scope.writer(name, dtype) for name in names], UNSIGNED[dtype.itemsize]

    def step(group: Group) -> None:
        columns = np.ascontiguousarray(load(group, address(group), space, bits, len(writers)).T)
        for place, write in enumerate(writers):
            write(group, columns[place])

    def load_argument(group: Group) -> None:
        argument = group.wave.launch.arguments[base]
        if len(argument) == dtype.itemsize:
            writers[0](group, argument.view(dtype))
        else:
            step(group)

    return load_argument if space == "param" and base in scope.addresses and not offset and len(names) == 1 else step


@instruction("st")
def _store_rule(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    space, dtype, names = _layout(mnemonic, operands[1])
    address, bits = scope.address(operands[0]), UNSIGNED[dtype.itemsize]
    readers = [scope.reader(name, bits) for name in names]

    def step(group: Group) -> None:
        values = np.empty((len(group.members), len(readers)), bits)
        for place, read in enumerate(readers):
            values[:, place] = read(group)
        _store(group, address(group), space, values)

    return step


_UPDATES: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


@instruction("atom", "red")
def _atomic(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    """Only of integers, since a sum of floats in the order that threads arrive is not repeatable."""
    mnemonic.take("relaxed", "acquire", "release", "acq_rel")
    mnemonic.take(*_SCOPES)
    space, update = _space(mnemonic), _UPDATES[mnemonic.need(*_UPDATES)]
    dtype = TYPES[mnemonic.need("b32", "b64", "u32", "u64", "s32", "s64")]
    target, pointer, *sources = operands if mnemonic.opcode == "atom" else ["_", *operands]
    address, readers = scope.address(pointer), [scope.reader(source, dtype) for source in sources]
    write, lowest, span = scope.writer(target, dtype), int(np.iinfo(dtype).min), 256**dtype.itemsize

    def step(group: Group) -> None:
        values, olds = [group.spread(read(group)) for read in readers], np.empty(len(group.members), dtype)
        for positions, access in _accesses(group, address(group), space, dtype, 1):
            access.note("atomic update")
            indices = access.group.spread(access.indices).tolist()
            cells, seen = dict(zip(access.indices.tolist(), access.read()[:, 0].tolist())), []
            # The last thread goes first, so that a kernel that counts on the order of threads is found out.
            for index, *arguments in reversed(list(zip(indices, *(value[positions].tolist() for value in values)))):
                seen.append(cells[index])
                cells[index] = (update(cells[index], *arguments) - lowest) % span + lowest
            access.data[list(cells), 0] = np.array(list(cells.values()), dtype)
            olds[positions] = np.array(seen[::-1], dtype)
        write(group, olds)

    return step


@instruction("membar", "fence")
def _fence(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    """Only barriers count as ordering, so data that is passed by a fence and a flag is reported as a race."""
    mnemonic.take("sc", "acq_rel", "acquire", "release")
    mnemonic.need(*_SCOPES, "gl")
    return lambda group: None


@instruction("trap")
def _trap(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    def step(group: Group) -> None:
        raise Fault("trap", "the kernel aborted", int(group.members[0]))

    return step
