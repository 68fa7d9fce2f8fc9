"""Walk the tape backwards. Derivatives are ordinary primitive calls, so this same walk is what a tracer records."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pliant.autograd import anomalies
from pliant.autograd.completion import backward_pass
from pliant.autograd.grad_mode import recording
from pliant.autograd.mutation import write
from pliant.autograd.presence import Condition, Conditions, Gradient, Perhaps, perhaps, pull_back_possible, taken_apart
from pliant.autograd.row_gradient import RowGradient, look_up_rows
from pliant.autograd.watching import watch
from pliant.core import arrays
from pliant.core.devices import is_meta, is_on_gpu
from pliant.core.dispatch import current
from pliant.core.dtypes import computation_dtype
from pliant.core.locks import fork_safe_lock
from pliant.core.primitive import Primitive
from pliant.core.state import setting, state
from pliant.core.storage import Storage, WriteObserver
from pliant.core.tape import (
    Edge,
    Gradients,
    Leaf,
    PrimitiveNode,
    Relay,
    TapeNode,
    TensorType,
    already_released,
    reachable,
)
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.primitives.creation import full, zeros_like
from pliant.primitives.elementwise import add, convert, copy
from pliant.primitives.reductions import reduce_sum
from pliant.primitives.transfer import placed
from pliant.primitives.views import concatenate, reshape, take_slice
from pliant.sizes import SymInt, as_template, prove, require, require_shape, sym_not

Tensors = Tensor | Iterable[Tensor]
Seeds = Tensor | Iterable[Tensor | None] | None
_Item = TypeVar("_Item")

# The key in `Node.hooks` of the functions that are called once a leaf's `.grad` has been updated. They get the leaf,
# and the condition on which the gradient that was added exists.
AFTER_ACCUMULATION = -1

# Threads may run backward passes into the same leaves, and adding to a `.grad` takes several steps. A trace adds to
# stand-ins of its own, and must not hold this lock while it waits for the compiler's.
_accumulating = fork_safe_lock()


class UserNode(TapeNode):
    """A node whose `backward` is the user's code, which may write to the gradients that it is given."""

    __slots__ = ()


class Unfolded(NamedTuple):
    """The nodes that take the place of a `CompoundNode` in one walk, oldest first, and the edge for each output."""

    nodes: list[TapeNode]
    exits: list[Edge | None]


class CompoundNode(TapeNode):
    """A node that stands for many. Its outputs may be computed from each other, and from only some of its inputs."""

    __slots__ = ()

    @property
    def runs_python(self) -> bool:
        """Whether some of the many call the user's code, so that it always has to be unfolded."""
        raise NotImplementedError

    def leading(self, wanted: Sequence[bool], targets: Collection[int], is_exact: bool) -> Collection[int]:
        """The outputs from which a gradient reaches a `wanted` edge or an output among `targets`.

        Unless it `is_exact`, the answer may include those from which one would if a branch had gone the other way.
        """
        raise NotImplementedError

    def unfold(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        observed: Collection[int],
        targets: Collection[int] | None,
        is_exact: bool,
    ) -> Unfolded | None:
        """Nodes that lead to the `wanted` edges and to `targets`, with a `Gate` at each of the `observed` outputs.

        Without `targets` nothing is pruned. `None` says that `grads` are the whole gradients of those outputs
        already, and that `backward` will do.
        """
        raise NotImplementedError


class Gate(Relay):
    """Inside an unfolded node: where the whole gradient of some outputs of the `owner` passes."""

    __slots__ = ("owner", "positions")

    def __init__(self, owner: TapeNode, positions: Sequence[int]) -> None:
        super().__init__((), ())
        self.owner, self.positions = owner, positions


def fit_gradient(gradient: Tensor, target: TensorType) -> Tensor:
    """Give a gradient its tensor's shape, dtype and device.

    This one rule serves every node: what was broadcast is summed, and a real tensor that fed a complex op gets the
    real part.
    """
    if arrays.gpu_in_use:
        gradient = placed(gradient, is_on_gpu(target))
    if state.interpreter is None and not gradient._is_wrapper and gradient._data.shape == target.shape:
        return gradient if gradient.dtype is target.dtype else convert(gradient, target.dtype)
    shape = gradient.shape
    extra = len(shape) - len(target.shape)
    axes = [*range(extra)]
    axes += [extra + a for a, size in enumerate(target.shape) if prove(size == 1) and not prove(shape[extra + a] == 1)]
    if axes:
        gradient = reduce_sum(convert(gradient, computation_dtype(gradient.dtype)), axes=tuple(axes))
    # A size that is merely known to be 1 does not broadcast, and derivatives count on a literal 1 staying one.
    ones = (own for size, own in zip(target.shape, gradient.shape) if type(size) is int and size == 1)
    if extra or SymInt in map(type, ones):
        gradient = reshape(gradient, shape=tuple(target.shape))
    return convert(gradient, target.dtype)


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two gradients of one tensor. It is sparse if both are."""
    if type(first) is RowGradient and type(second) is RowGradient:
        return first.joined(second)
    dtype = second.dtype
    wide = computation_dtype(dtype)
    if first.dtype is dtype is wide:
        return add(first, second)
    return convert(add(convert(first, wide), convert(second, wide)), dtype)


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge] | None,
    accumulate: bool,
    retain_graph: bool,
    floor: int = 0,
) -> list[Gradient | None]:
    """Send each seed back from its edge, and return what reaches each target.

    Branches that lead to no target are pruned; without targets, nothing is. If `accumulate` is set, gradients are
    added to the `.grad` of the targets, or without targets to that of every leaf. Nodes whose `order` is below
    `floor` are left to an outer walk: they may be targets, but neither they nor their hooks run.
    """
    walk = _Walk(targets, accumulate, retain_graph)
    # Derivatives make tensors of their own, such as zeros, which for meta tensors must take no memory either.
    with setting(device="meta" if any(is_meta(seed) for _, seed in seeds) else None):
        walk.run(seeds, floor)
    return [walk.found[edge] if edge in walk.found else walk.gradient_at(edge) for edge in targets or ()]


def pull_back_along(
    routes: Mapping[TapeNode, list[bool]],
    seeds: Sequence[tuple[Edge, Tensor]],
    ends: Sequence[Edge],
    sparse_ends: Collection[Edge | None],
    is_spent: Callable[[Edge], bool],
    is_recorded: Callable[[Edge], Condition],
) -> tuple[list[Gradient | None], dict[Edge, Condition]]:
    """What reaches each of `ends` through the nodes of `routes`, youngest first, and the edges on the way.

    No hook runs and nothing is released. What reaches one of `sparse_ends` may be a `RowGradient`. A gradient
    for an edge that `is_spent` raises, on the runs on which it exists and eager code `is_recorded` there.
    """
    walk, visited = _Walk(None, accumulate=False, retain_graph=True), {}
    walk.sparse_ends = set(sparse_ends) if walk.is_plain else ()
    for edge, seed in seeds:
        walk.send(edge, seed)
    for node, wanted in routes.items():
        if node in walk.totals:
            grads = walk.totals.pop(node)
            for edge in [(node, position) for position, grad in enumerate(grads) if grad is not None]:
                exists = walk.conditions.get(edge, True) & is_recorded(edge)
                if is_spent(edge):
                    require(sym_not(exists), as_template(str(already_released(node))))
                    grads[edge[1]] = None
                else:
                    visited[edge] = exists
            if any(grad is not None for grad in grads):
                with setting(location=node.origin):
                    walk.pull_back(node, grads, wanted)
    return list(map(walk.gradient_at, ends)), visited


class _Walk:
    """One pass over the tape, from the youngest node to the oldest, so that each gradient is whole when it is used."""

    def __init__(self, targets: Sequence[Edge] | None, accumulate: bool, retain_graph: bool) -> None:
        self.accumulate = accumulate
        # Tangents are read from the tape later.
        self.retain_graph = retain_graph or state.forward is not None
        self.is_pruned = targets is not None
        # Whether hooks would show it if a pruned walk went further than it has to.
        self.is_hooked = False
        # By node, the positions of its outputs that are targets.
        self.targets: dict[TapeNode, set[int]] = {}
        for node, position in targets or ():
            self.targets.setdefault(node, set()).add(position)
        # If the walk is pruned: the nodes through which a target can be reached, and along which of their edges.
        self.routes: dict[TapeNode, list[bool]] = {}
        # For those of them that are compound, the outputs from which a target can be reached.
        self.leading: dict[TapeNode, Collection[int]] = {}
        # The nodes that have yet to be visited, oldest first.
        self.pending: list[TapeNode] = []
        self.found: dict[Edge, Gradient | None] = {}
        # What each node's outputs have received so far.
        self.totals: dict[TapeNode, list[Tensor | None]] = {}
        self.conditions: Conditions[Edge] = Conditions()
        # The edges whose total is memory that nothing else refers to.
        self.owned: set[Edge] = set()
        self.create_graph = state.grad_enabled
        # Anomaly detection has to see every gradient, so it rules out both shortcuts.
        self.is_watched = anomalies.is_anomaly_enabled()
        self.is_plain = not (self.create_graph or self.is_watched)
        self.may_add_in_place = self.is_plain and state.interpreter is None
        self.sparse_ends: Collection[Edge | None] = ()

    def run(self, seeds: Sequence[tuple[Edge, Tensor]], floor: int) -> None:
        """Visit every node from `floor` on that a gradient reaches."""
        nodes = [node for node in reachable((edge[0] for edge, _ in seeds), floor) if node.order >= floor]
        self.pending = nodes
        if self.is_pruned:
            self.is_hooked = any(node.has_hooks for node in nodes if not isinstance(node, Leaf))
        for node in nodes if self.is_pruned else ():
            if True in (wanted := list(map(self.leads_to_target, node.edges))):
                self.routes[node] = wanted
            if isinstance(node, CompoundNode) and (node in self.routes or node in self.targets):
                self.leading[node] = node.leading(wanted, self.targets.get(node, ()), self.is_hooked)
        for edge, seed in seeds:
            if not self.is_pruned or self.leads_to_target(edge):
                self.send(edge, seed)
        while nodes:
            # Taken off the list, so that a node which nothing else keeps is freed once it has run.
            node = nodes.pop()
            if node not in self.totals:
                continue
            if node.origin is None:
                self.visit(node)
            else:
                with setting(location=node.origin):
                    self.visit(node)

    def total_at(self, node: TapeNode, position: int) -> Tensor | None:
        """What has reached one output of a node."""
        return self.totals[node][position] if node in self.totals else None

    def gradient_at(self, edge: Edge) -> Gradient | None:
        """`total_at`, with the condition on which it exists."""
        total = self.total_at(*edge)
        return None if total is None else perhaps(total, self.conditions.get(edge, True))

    def leads_to_target(self, edge: Edge | None) -> bool:
        """Whether `edge` is a target, or on the way to one."""
        if edge is None:
            return False
        node, position = edge
        if node in self.leading:
            return position in self.leading[node]
        return node in self.routes or position in self.targets.get(node, ())

    def takes_rows(self, node: TapeNode, position: int) -> bool:
        """Whether a gradient may stay sparse, since nothing on its way from here reads it."""
        if self.accumulate:
            return self.is_plain and isinstance(node, Leaf) and not _hooks(node, position)
        return (node, position) in self.sparse_ends

    def send(self, edge: Edge, gradient: Gradient) -> None:
        """Add to the total of `edge`."""
        node, position = edge
        if isinstance(gradient, Perhaps) or self.conditions:
            gradient, exists = taken_apart(gradient)
            self.conditions.arrived(edge, exists, self.total_at(node, position) is None)
        if type(gradient) is not RowGradient:
            gradient = fit_gradient(gradient, node.outputs[position])
        elif not self.takes_rows(node, position):
            gradient = gradient.dense()
        if node not in self.totals:
            self.totals[node] = [None] * len(node.outputs)
        grads = self.totals[node]
        total = grads[position]
        grads[position] = gradient if total is None else add_gradients(total, gradient)

    def send_slice(self, edge: Edge, gradient: Tensor, params: Params) -> None:
        """Add into a part of the total. A loop that reads `x[step]` would otherwise take quadratic time."""
        node, position = edge
        grads = self.totals.setdefault(node, [None] * len(node.outputs))
        total = grads[position]
        if total is None or edge not in self.owned:
            total = grads[position] = zeros_like(node.outputs[position]) if total is None else copy(total)
            self.owned.add(edge)
        part = take_slice(total, **params)
        write(part, add_gradients(part, gradient))

    def visit(self, node: TapeNode) -> None:
        """Show the whole gradients of a node's outputs to whoever asked, and send them on."""
        grads = self.totals.pop(node)
        is_observed = node.hooks or node.retained or node in self.targets
        if self.is_pruned:
            wanted = self.routes.pop(node, None) or [False] * len(node.edges)
        else:
            wanted = [edge is not None for edge in node.edges]
        if isinstance(node, CompoundNode):
            if (is_observed or node.runs_python) and self.unfold(node, grads, wanted):
                return
        elif type(node) is Gate:
            for observer, position in ((node, 0), *((node.owner, position) for position in node.positions)):
                self.observe((observer, position), (node, 0), grads)
            is_observed = False
        if is_observed:
            for position in range(len(grads)):
                self.observe((node, position), (node, position), grads)
            if all(grad is None for grad in grads):
                return
        if True in wanted:
            self.pull_back(node, grads, wanted)

    def unfold(self, node: CompoundNode, grads: Gradients, wanted: list[bool]) -> bool:
        """Go on through the parts of `node` instead of through the node, if that is needed."""
        targets = self.targets.get(node, set())
        observed = {*targets, *(node.retained or ()), *(key for key in node.hooks or () if _hooks(node, key))}
        if (
            unfolded := node.unfold(grads, wanted, observed, targets if self.is_pruned else None, self.is_hooked)
        ) is None:
            return False
        self.pending += unfolded.nodes
        self.routes.update((part, [edge is not None for edge in part.edges]) for part in unfolded.nodes)
        for position, (grad, edge) in enumerate(zip(grads, unfolded.exits)):
            if grad is not None and edge is not None:
                exists = self.conditions.get((node, position), True)
                self.send(edge, grad if exists is True else Perhaps(grad, exists))
        return True

    def is_present(self, edge: Edge, grads: list[Tensor | None]) -> bool:
        """Whether the gradient of `edge`, one of `grads`, exists. The user's code must not run on one that does not."""
        if not self.conditions.pop(edge, True):
            grads[edge[1]] = None
        return grads[edge[1]] is not None

    def observe(self, observed: Edge, edge: Edge, grads: list[Tensor | None]) -> None:
        """Show the gradient of `edge`, one of `grads`, to the hooks of `observed`, to its `.grad` and as a target."""
        node, position = observed
        hooks = _hooks(node, position) if node.hooks else ()
        gradient = grads[edge[1]]
        if gradient is None or (hooks and not self.is_present(edge, grads)):
            return
        for hook in hooks:
            grads[edge[1]] = None
            with self.lending([gradient], grads):
                replacement = hook(gradient)
            grads[edge[1]] = gradient = gradient if replacement is None else replacement
        exists = self.conditions.get(edge, True)
        if node.retained and position in node.retained and (self.accumulate or not isinstance(node, Leaf)):
            is_spare = isinstance(node, Leaf) and edge in self.owned and not hooks
            _store_retained(node, node.retained[position](), gradient, exists, is_spare)
        if position in self.targets.get(node, ()):
            self.found[observed] = perhaps(gradient, exists)

    def pull_back(self, node: TapeNode, grads: list[Tensor | None], wanted: list[bool]) -> None:
        """Send the gradients of a node's outputs along its `wanted` edges."""
        primitive = node.primitive if type(node) is PrimitiveNode else None
        if primitive is take_slice and self.may_add_in_place:
            assert type(node) is PrimitiveNode and node.edges[0] is not None and grads[0] is not None
            self.send_slice(node.edges[0], grads[0], node.params)
            return
        if self.conditions and _runs_python(node, primitive):
            if not [position for position in range(len(grads)) if self.is_present((node, position), grads)]:
                return
            gradients: Sequence[Gradient | None] = self.derive(node, wanted, grads)
        elif self.conditions:
            conditions = [self.conditions.get((node, position), True) for position in range(len(grads))]
            derive = functools.partial(self.derive, node, wanted)
            gradients = pull_back_possible(primitive, derive, grads, conditions)
        else:
            gradients = self.derive(node, wanted, grads)
        for edge, gradient, is_wanted in zip(node.edges, gradients, wanted):
            if is_wanted and gradient is not None and edge is not None:
                self.send(edge, gradient)
                if node.gives_own_memory and self.may_add_in_place and type(gradient) is Tensor:
                    self.owned.add(edge)
        if not self.retain_graph:
            node.release()

    def derive(self, node: TapeNode, wanted: list[bool], grads: list[Tensor | None]) -> Sequence[Gradient | None]:
        """The gradients of a node's inputs, from those of its outputs."""
        primitive = node.primitive if type(node) is PrimitiveNode else None
        if primitive is look_up_rows and (table := node.edges[0]) is not None and self.takes_rows(*table):
            assert type(node) is PrimitiveNode and grads[0] is not None
            return [RowGradient.of_lookup(node, grads[0])]
        backward = anomalies.checked_backward if self.is_watched else type(node).backward
        if _runs_python(node, primitive):
            with self.lending(grads):
                return backward(node, grads, wanted)
        if arrays.gpu_in_use and type(node) is PrimitiveNode and is_on_gpu(node.outputs[0]):
            with setting(device=state.device or "cuda"):
                return backward(node, grads, wanted)
        return backward(node, grads, wanted)

    @contextlib.contextmanager
    def lending(self, lent: Sequence[Tensor | None], *others: list[Tensor | None]) -> Iterator[None]:
        """A block in which the user's code has the gradients `lent`.

        A derivative such as that of `add` sends one tensor along several edges. So if that code is about to write
        to one, the totals and the `others` that share its memory are copied first.
        """
        loan = _Loan({gradient._storage for gradient in lent if gradient is not None}, self, others)
        for storage in loan.storages:
            storage.add_observer(loan)
        try:
            yield
        finally:
            for storage in loan.storages:
                storage.remove_observer(loan)


@dataclass(eq=False)
class _Loan(WriteObserver):
    """Gradients in these `storages` are with the user's code."""

    is_settled_by_write = True

    storages: set[Storage]
    walk: _Walk
    others: Sequence[list[Tensor | None]]

    def before_write(self) -> None:
        with setting(grad_enabled=self.walk.create_graph):
            for grads in (*self.walk.totals.values(), *self.others):
                grads[:] = [copy(x) if x is not None and self._is_lent(x) else x for x in grads]
            for edge, found in self.walk.found.items():
                if found is not None:
                    gradient, exists = taken_apart(found)
                    self.walk.found[edge] = perhaps(copy(gradient), exists) if self._is_lent(gradient) else found

    def _is_lent(self, gradient: Tensor) -> bool:
        return not gradient._is_wrapper and gradient._storage in self.storages


def _runs_python(node: TapeNode, primitive: Primitive | None) -> bool:
    return isinstance(node, UserNode) if primitive is None else primitive.runs_python


def _hooks(node: TapeNode, key: int) -> list[Callable[..., Tensor | None]]:
    # A copy, since a hook may remove itself.
    return list(node.hooks.get(key, {}).values()) if node.hooks else []


def _store_retained(node: TapeNode, tensor: Tensor | None, gradient: Tensor, exists: Condition, is_spare: bool) -> None:
    # A leaf that was frozen after the forward pass gets no gradient.
    if tensor is not None and tensor._node is not None:
        if state.interpreter is None:
            with _accumulating:
                _add_to_grad(tensor, gradient, exists, is_spare)
        else:
            _add_to_grad(tensor, gradient, exists, is_spare)
        for hook in _hooks(node, AFTER_ACCUMULATION) if node.hooks else ():
            hook(tensor, exists)


def stored_grad(tensor: Tensor) -> Tensor | None:
    """The gradient of a dense tensor as it is held, which may be as a `RowGradient`."""
    gradient = tensor._grad if state.interpreter is None else state.interpreter.gradient_of(current(tensor))
    if isinstance(gradient, RowGradient):
        template = "grad: a tensor of shape {} has a sparse gradient of shape {}; call zero_grad() after resizing it"
        require_shape(tensor.shape, gradient.shape, template)
    return gradient


def possible_grad(tensor: Tensor) -> Tensor | None:
    """`get_grad` without its guard, for code that treats zeros as it does `None`, or that heeds `_exists`."""
    dense = tensor._unwrap()
    gradient = stored_grad(dense)
    if isinstance(gradient, RowGradient):
        gradient, exists = gradient.dense(), gradient._exists
        _set_grad_if(dense, gradient, exists)
    return None if gradient is None else tensor._wrap_gradient(gradient)


def get_grad(tensor: Tensor) -> Tensor | None:
    """The `.grad` of a tensor. Once it has been read it is dense, since the reader may write to it."""
    gradient = possible_grad(tensor)
    return gradient if gradient is not None and gradient._unwrap()._exists else None


def set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    """Replace the `.grad` of a dense tensor."""
    current(tensor)._grad = gradient


def _set_grad_if(tensor: Tensor, gradient: Tensor, exists: Condition) -> None:
    if gradient._exists is not exists:
        gradient._exists = exists
    set_grad(tensor, gradient)


def _add_to_grad(tensor: Tensor, gradient: Tensor, exists: Condition, is_spare: bool) -> None:
    """Add to the `.grad` of a dense tensor, in place unless the sum is to be differentiated."""
    previous = stored_grad(tensor)
    if previous is None:
        # Unless it `is_spare`, the gradient may be a broadcast view, or be shared with another tensor's.
        _set_grad_if(tensor, gradient if is_spare or isinstance(gradient, RowGradient) else copy(gradient), exists)
    elif state.grad_enabled or isinstance(previous, RowGradient):
        _set_grad_if(tensor, add_gradients(previous, gradient), previous._exists | exists)
    else:
        write(previous, add_gradients(previous, gradient))
        if previous._exists is not True:
            previous._exists |= exists


def as_tuple(value: Tensor | Iterable[_Item]) -> tuple[Tensor | _Item, ...]:
    """One tensor, or any iterable of them, as a tuple."""
    return (value,) if isinstance(value, Tensor) else tuple(value)


def _edge_of(tensor: Tensor, op: str, role: str) -> Edge:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {role} must be a tensor, not {type(tensor).__name__}")
    dense = current(tensor._unwrap())
    if dense._node is None:
        raise RuntimeError(
            f"{op}: {role} does not require grad and does not have a grad_fn; call requires_grad_() on the tensors "
            "that it is computed from, and compute it outside no_grad()"
        )
    return dense._node, dense._output_index


def _seeds(op: str, tensors: Tensors, given: Seeds) -> list[tuple[Edge, Tensor]]:
    outputs = as_tuple(tensors)
    gradients = (None,) * len(outputs) if given is None else as_tuple(given)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"{op}: got {len(outputs)} outputs but {len(gradients)} gradients; give one for each")
    return [
        (_edge_of(output, op, f"element {position} of tensors"), _seed(op, output, gradient))
        for position, (output, gradient) in enumerate(zip(outputs, gradients))
    ]


def _seed(op: str, output: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        output._expect_batch(op)
        shape = tuple(output._unwrap().shape)
        template = op + ": grad can be implicitly created only for {} outputs, not for {}; pass the gradient"
        require(math.prod(shape) == 1, template, "scalar", tuple(output.shape))
        require(not output.dtype.is_complex, template, "real scalar", output.dtype)
        with setting(device="meta" if is_meta(output) else None):
            return full(shape=shape, value=1, dtype=output.dtype)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"{op}: a gradient must be a tensor or None, not {type(gradient).__name__}")
    template = op + ": mismatch in shape: the gradient has shape {} and the output has shape {}"
    require_shape(gradient.shape, output.shape, template)
    if gradient.dtype.is_complex != output.dtype.is_complex:
        raise RuntimeError(f"{op}: the gradient has dtype {gradient.dtype} and the output has dtype {output.dtype}")
    return output._align_gradient(gradient)


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | Mapping[str, Tensor] | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf behind them, or only to that of `inputs`."""
    seeds = _seeds("backward", tensors, grad_tensors)
    targets = None
    if inputs is not None:
        inputs = as_tuple(inputs.values() if isinstance(inputs, Mapping) else inputs)
        if not inputs:
            raise RuntimeError("backward: `inputs` cannot be empty; leave it out to reach every leaf")
        targets = [_edge_of(tensor, "backward", "a tensor in `inputs`") for tensor in inputs]
        for tensor in inputs:
            tensor.retain_grad()
    with setting(grad_enabled=bool(create_graph), autocast=None), backward_pass():
        run_backward(seeds, targets, True, bool(create_graph if retain_graph is None else retain_graph))


def _rows_of(batches: Seeds) -> list[tuple[Tensor, ...]]:
    given = () if batches is None else as_tuple(batches)
    counts = [x.shape[0] if isinstance(x, Tensor) and x.ndim else 0 for x in given]
    if not counts or any(count != counts[0] for count in counts) or counts[0] == 0:
        raise RuntimeError(
            "grad: with is_grads_batched=True, each of grad_outputs needs the same number of rows, not 0"
        )
    return list(zip(*(x.unbind() for x in given if x is not None)))


def grad(
    outputs: Tensors,
    inputs: Tensors | Mapping[str, Tensor],
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradient of `outputs` with respect to each of `inputs`. No leaf's `.grad` changes.

    The result is a tuple, or a dict with the same keys if `inputs` is one. With `is_grads_batched`, each row of
    `grad_outputs` is taken in turn; `func.vmap` of this function takes all at once.
    """
    names = list(inputs) if isinstance(inputs, Mapping) else None
    inputs = as_tuple(inputs.values() if isinstance(inputs, Mapping) else inputs)
    if not inputs:
        raise RuntimeError("grad: `inputs` cannot be empty; name the tensors to differentiate with respect to")
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported; use backward() to fill in `.grad`")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True, or left out")
    if is_grads_batched:
        rows = [
            grad(outputs, inputs, row, True, create_graph, True, allow_unused, False, materialize_grads)
            for row in _rows_of(grad_outputs)
        ]
        stacks = [
            None if column[0] is None else concatenate(*(x.unsqueeze(0) for x in column), axis=0)
            for column in zip(*rows)
        ]
        return tuple(stacks) if names is None else dict(zip(names, stacks))
    seeds = _seeds("grad", outputs, grad_outputs)
    targets = [_edge_of(tensor, "grad", "one of the differentiated tensors") for tensor in inputs]
    for tensor in inputs:
        watch(current(tensor._unwrap()))
    with setting(**recording(bool(create_graph)), autocast=None):
        gradients = run_backward(seeds, targets, False, bool(create_graph if retain_graph is None else retain_graph))
    results = []
    for position, (tensor, possible) in enumerate(zip(inputs, gradients)):
        gradient, exists = (None, False) if possible is None else taken_apart(possible)
        if materialize_grads:
            if gradient is None:
                gradient = zeros_like(tensor._unwrap()).requires_grad_(bool(create_graph))
        elif not allow_unused:
            template = (
                "grad: the differentiated tensor at index {} appears to not have been used in the graph; pass "
                "allow_unused=True to get None for it"
            )
            require(exists, template, position)
        elif not exists:
            gradient = None
        results.append(None if gradient is None else tensor._wrap_gradient(gradient))
    return tuple(results) if names is None else dict(zip(names, results))
