"""Step through all rows at once, as a recurrent layer does, in time and memory that follow the values.

A loop needs one shape in every step, so the rows are laid end to end in lanes, and a lane's state restarts wherever a
new row begins. Cutting the values every `longest` entries says in which lane each row starts. That gives fewer than
`2 * longest` steps, and at most about twice as many cells as values, however unequal the rows are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import unsupported
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.creation import full
from pliant.primitives.elementwise import where, zero_where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.segments import starts_of

States = tuple[Tensor, ...]


def scan_rows(
    counted_loop: Callable[..., tuple[States, States]],
    advance: Callable[[Tensor, States], States],
    x: Tensor,
    firsts: Sequence[Tensor],
) -> tuple[States, Tensor]:
    """Run `states = advance(entry, states)` along each row of `x`, which has a batch, a length and features.

    `firsts` are the `(B, width)` states before the first entry. Gives the states after the last, and the first of the
    states at every entry. `counted_loop` comes from a higher layer.
    """
    if not isinstance(x, JaggedTensor) or sorted(x._packing.axes, key=str) != [0, 1] or x.ndim != 3:
        raise unsupported("recurrence", "the input must have a batch, one jagged length, and then features")
    level = x._packing.level
    lengths, starts = level.lengths(), starts_of(level.offsets())
    longest = read_number(lengths.amax(initial=1), 1)
    lane_count = level.total() // longest + 1
    first_steps, lanes = starts % longest, starts // longest
    step_count = read_number((first_steps + lengths).amax(initial=1), 1)
    first_cells = first_steps * lane_count + lanes
    cells = level.inherit(first_cells, 0) + level.positions(1) * lane_count

    def laid_out(values: Tensor, idle: complex) -> Tensor:
        empty = full(shape=(step_count * lane_count, values.shape[1]), value=idle, dtype=values.dtype)
        return scatter(empty, values, cells, combiner="replace").unflatten(0, (step_count, lane_count))

    # An idle cell restarts too, so that nothing can grow there without bound.
    inputs, restarts = laid_out(x._values, 0), laid_out((level.positions(1) == 0).unsqueeze(1), True)
    fresh = [laid_out(level.inherit(first, 0), 0) for first in firsts]

    def step(position: int, states: States) -> tuple[States, States]:
        states = tuple(where(restarts[position], new[position], old) for new, old in zip(fresh, states))
        states = tuple(advance(inputs[position], states))
        return states, states

    zeros = [full(shape=(lane_count, first.shape[1]), value=0, dtype=first.dtype) for first in firsts]
    histories = [history.flatten(0, 1) for history in counted_loop(step_count, step, zeros)[1]]
    is_empty = lengths == 0
    last_cells = zero_where(is_empty, first_cells + (lengths - 1) * lane_count)
    lasts = (where(is_empty.unsqueeze(1), first, gather(each, last_cells)) for first, each in zip(firsts, histories))
    return tuple(lasts), x._rewrap(gather(histories[0], cells))
