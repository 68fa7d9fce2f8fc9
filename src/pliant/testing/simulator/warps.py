"""The rules of what threads do together: barriers, exchanges within a warp, and the tensor cores' products.

Threads run in step as far as their paths allow. So if a partner that has not exited is elsewhere, the paths differ.
"""

from __future__ import annotations

import numpy as np

from pliant.testing.simulator.accesses import load
from pliant.testing.simulator.decoding import F32, F64, PRED, U16, U32, U64, Mnemonic, Scope, elements, instruction
from pliant.testing.simulator.faults import Fault
from pliant.testing.simulator.races import after_barrier
from pliant.testing.simulator.syntax import TYPES
from pliant.testing.simulator.threads import BLOCK, STAMP, WARP, Group, Step

_ALL_LANES = np.array([0xFFFF_FFFF], U32)


def _is_of_whole_warps(group: Group) -> bool:
    members = group.members
    if len(members) == len(group.wave.indices):
        return True
    return len(members) % WARP == 0 and not np.count_nonzero(members[::WARP] >> 5 != members[WARP - 1 :: WARP] >> 5)


def _lane_masks(group: Group, chosen: np.ndarray) -> np.ndarray:
    """For each thread, the mask of the lanes of its warp that are among the threads `chosen` of the wave."""
    return np.packbits(chosen, bitorder="little").view(U32)[group.members >> 5]


def _present(group: Group, among: np.ndarray | bool = True) -> np.ndarray:
    chosen = np.zeros(len(group.wave.indices), bool)
    chosen[group.members] = among
    return _lane_masks(group, chosen)


def _meet(group: Group, masks: np.ndarray) -> None:
    """See that each thread is in its own mask, and that all others in it are here or have exited."""
    if len(masks) == 1 and masks[0] == _ALL_LANES[0] and _is_of_whole_warps(group):
        return
    missing = masks & _lane_masks(group, group.wave.is_alive) & ~_present(group) | ~masks & 1 << (group.members & 31)
    if np.count_nonzero(missing):
        position = int(np.nonzero(missing)[0][0])
        detail = f"the lanes {missing[position]:#010x} of a warp do not take part as its mask says"
        raise Fault("divergence", detail, int(group.members[position]))


@instruction("bar", "barrier")
def _barrier(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    is_of_block = not mnemonic.take("warp")
    mnemonic.take("cta")
    mnemonic.take("aligned")
    vote = mnemonic.need("sync", "red") == "red" and mnemonic.need("and", "or", "popc")
    if len(operands) != (3 if vote else 1):
        raise Fault("unsupported", "a barrier for part of a block")
    stamps, masks = scope.reader(STAMP, U64), scope.reader("0" if is_of_block else operands[0], U32)
    ballot = scope.reader(operands[2] if vote else "0", PRED)
    write_vote = scope.writer(operands[0], TYPES[mnemonic.need("pred", "u32")]) if vote else None
    write_stamps = scope.writer(STAMP, U64)

    def step(group: Group) -> None:
        if is_of_block:
            _meet_block(group)
        else:
            _meet(group, masks(group))
        later = after_barrier(stamps(group), is_of_block)
        if later is None:
            raise Fault("unsupported", "too many barriers in one launch to keep them apart")
        write_stamps(group, later)
        if write_vote is not None:
            blocks = group[BLOCK]
            ayes = np.bincount(blocks, group.spread(ballot(group)))[blocks].astype(U32)
            write_vote(
                group, ayes if vote == "popc" else ayes > 0 if vote == "or" else ayes == np.bincount(blocks)[blocks]
            )

    return step


def _meet_block(group: Group) -> None:
    wave = group.wave
    if len(group.members) == len(wave.indices):
        # Nothing so far can race with anything later, which spares most of the search.
        for region in wave.variables.values():
            region.histories = {}
        return
    arrived = np.bincount(group[BLOCK], minlength=len(wave.blocks))
    expected = wave.is_alive.reshape(len(wave.blocks), -1).sum(axis=1)
    (short,) = np.nonzero(arrived * (arrived != expected))
    if len(short):
        detail = f"{arrived[short[0]]} of a block's {expected[short[0]]} threads reach a barrier"
        raise Fault("divergence", detail, int(group.members[group[BLOCK] == short[0]][0]))


@instruction("activemask")
def _active_mask(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    write = scope.writer(operands[0], TYPES[mnemonic.need("b32")])
    return lambda group: write(group, _present(group))


@instruction("shfl")
def _shuffle(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    mnemonic.need("sync")
    mnemonic.need("b32")
    mode = mnemonic.need("up", "down", "bfly", "idx")
    values, distances, limits, masks = (scope.reader(operand, U32) for operand in operands[1:])
    target, _, flag = operands[0].partition("|")
    write, write_flag = scope.writer(target, U32), scope.writer(flag or "_", PRED)

    def step(group: Group) -> None:
        _meet(group, masks(group))
        members, distance, limit = group.members, distances(group) & 31, limits(group)
        lane, segment = members & 31, limit >> 8 & 31
        bound = lane & segment | limit & 31 & ~segment
        if mode == "idx":
            source = lane & segment | distance & ~segment
        else:
            source = lane - distance if mode == "up" else lane + distance if mode == "down" else lane ^ distance
        in_range = source >= bound if mode == "up" else source <= bound
        # What comes from a lane that has exited is undefined.
        offered = np.full(len(group.wave.indices), 0x7FA5_7FA5, U32)
        offered[members] = values(group)
        write(group, offered.take(members + (source - lane) * in_range))
        write_flag(group, in_range)

    return step


@instruction("vote")
def _vote(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    mnemonic.need("sync")
    mode = mnemonic.need("all", "any", "uni", "ballot")
    ballots, masks = scope.reader(operands[1], PRED), scope.reader(operands[2], U32)
    write = scope.writer(operands[0], TYPES[mnemonic.need("b32" if mode == "ballot" else "pred")])

    def step(group: Group) -> None:
        mask = masks(group)
        _meet(group, mask)
        ayes, voters = _present(group, ballots(group)) & mask, _present(group) & mask
        results = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters, "uni": (ayes == 0) | (ayes == voters)}
        write(group, results[mode])

    return step


def _among_partners(group: Group, values: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each thread a row: the values of its warp's lanes, and which of those take part."""
    _meet(group, masks)
    offered = np.zeros(len(group.wave.indices), values.dtype)
    offered[group.members] = values
    takes_part = (_present(group) & masks)[:, None] >> np.arange(WARP, dtype=U32) & 1
    return offered.reshape(-1, WARP)[group.members >> 5], takes_part.astype(bool)


@instruction("match")
def _match(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    mnemonic.need("any")
    mnemonic.need("sync")
    values, masks = scope.reader(operands[1], TYPES[mnemonic.need("b32", "b64")]), scope.reader(operands[2], U32)
    write = scope.writer(operands[0], U32)

    def step(group: Group) -> None:
        others, takes_part = _among_partners(group, values(group), masks(group))
        write(group, np.packbits((others == values(group)[:, None]) & takes_part, bitorder="little").view(U32))

    return step


@instruction("redux")
def _reduce(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    mnemonic.need("sync")
    dtype = TYPES[mnemonic.need("u32", "s32", "b32")]
    limits = np.iinfo(dtype)
    rules: dict[str, tuple[np.ufunc, int]] = {
        "add": (np.add, 0),
        "min": (np.minimum, limits.max),
        "max": (np.maximum, limits.min),
        "and": (np.bitwise_and, limits.max),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }
    combine, identity = rules[mnemonic.need(*rules)]
    values, masks = scope.reader(operands[1], dtype), scope.reader(operands[2], U32)
    write = scope.writer(operands[0], dtype)

    def step(group: Group) -> None:
        others, takes_part = _among_partners(group, values(group), masks(group))
        write(group, combine.reduce(others, axis=1, dtype=dtype, where=takes_part, initial=identity))

    return step


# Matrices. A fragment is a grid of tiles, one in each register, that are numbered down the columns of the grid.
# Lane `4 * g + t` holds the `t`-th quarter of row `g` of each tile. The right operand is held transposed.


def _need_whole_warps(group: Group) -> None:
    if not _is_of_whole_warps(group):
        raise Fault("divergence", "only part of a warp reaches an instruction for matrices", int(group.members[0]))


def _matrices(registers: list[np.ndarray], dtype: np.dtype, tiles_down: int) -> np.ndarray:
    """One matrix for each warp."""
    tiles = np.array(registers).view(dtype)
    tiles = tiles.reshape(len(registers) // tiles_down, tiles_down, len(registers[0]) // WARP, 8, -1)
    return tiles.transpose(2, 1, 3, 0, 4).astype(F64, order="C").reshape(tiles.shape[2], 8 * tiles_down, -1)


# By shape and type of operands: the registers of the left operand, of the right one and of the sums.
_PRODUCTS = {
    ("m16n8k16", "f16"): [4, 2, 4],
    ("m16n8k16", "bf16"): [4, 2, 4],
    ("m16n8k8", "f16"): [2, 1, 4],
    ("m16n8k8", "bf16"): [2, 1, 4],
    ("m16n8k8", "tf32"): [4, 2, 4],
    ("m8n8k4", "f64"): [1, 1, 2],
}


@instruction("mma")
def _multiply_matrices(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    """The sum is rounded once, to nearest. The hardware's order and rounding are not specified."""
    shape, name = mnemonic.need(*(shape for shape, _ in _PRODUCTS)), mnemonic.need("f16", "bf16", "tf32", "f64")
    total_name = "f64" if name == "f64" else "f32"
    for modifier in ("sync", "aligned", "row", "col", name, total_name, total_name):
        mnemonic.need(modifier)
    targets, *sources = map(elements, operands)
    if _PRODUCTS.get((shape, name)) != [len(source) for source in sources] or ".row.col." not in mnemonic.text:
        mnemonic.refuse()
    total, element, tiles_down = TYPES[total_name], TYPES.get(name, F32), len(targets) // 2
    lefts, rights = ([scope.reader(each, U64 if name == "f64" else U32) for each in source] for source in sources[:2])
    addends = [scope.reader(each, total) for each in sources[2]]
    writers = [scope.writer(target, total) for target in targets]

    def step(group: Group) -> None:
        _need_whole_warps(group)
        left, right = ([group.spread(read(group)) for read in readers] for readers in (lefts, rights))
        if name == "tf32":
            left, right = ([value & 0xFFFF_E000 for value in values] for values in (left, right))
        product = _matrices(left, element, tiles_down) @ _matrices(right, element, 1).transpose(0, 2, 1)
        # A lane's quarter of a row of sums is two elements, each in a register of its own.
        parts = product.reshape(-1, tiles_down, WARP, 2).transpose(1, 3, 0, 2).reshape(len(writers), -1)
        sums = [(part + read(group)).astype(total) for part, read in zip(parts, addends)]
        for write, value in zip(writers, sums):
            write(group, value)

    return step


@instruction("ldmatrix")
def _load_matrices(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    """Lane `8 * i + g` gives the address of row `g` of tile `i`."""
    targets = elements(operands[0])
    for modifier in ("sync", "aligned", "m8n8", "b16", f"x{len(targets)}"):
        mnemonic.need(modifier)
    mnemonic.take("shared", "shared::cta")
    transposes, address = mnemonic.take("trans"), scope.address(operands[1])
    writers = [scope.writer(target, U32) for target in targets]

    def step(group: Group) -> None:
        _need_whole_warps(group)
        givers, addresses = group, group.spread(address(group))
        if len(writers) < 4:
            (positions,) = np.nonzero(group.members & 31 < 8 * len(writers))
            givers, addresses = group.part(positions), addresses[positions]
        tiles = load(givers, addresses, "shared", U64, 2).view(U16).reshape(-1, len(writers), 8, 8)
        registers = np.ascontiguousarray(tiles.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))).view(U32)
        for write, register in zip(writers, registers):
            write(group, register.reshape(-1))

    return step
