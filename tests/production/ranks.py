"""What each rank of test_distributed.py runs: the scenarios named on the command line. It works as one process too."""

import copy
import sys
import warnings
from unittest import mock

import pliant
from pliant import distributed, nn
from pliant.nn.parallel import DistributedDataParallel
from pliant.testing import assert_close
from pliant.utils.data import DataLoader, TokenBalancedBatchSampler, jagged_collate

distributed.init_process_group()
RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
TOTAL = SIZE * (SIZE + 1) // 2


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")


def assert_in_step():
    """A repeated or skipped collective would pair this with another call."""
    ranks = [None] * SIZE
    distributed.all_gather_object(ranks, RANK)
    assert ranks == list(range(SIZE))


def collectives():
    def exchange(x):
        results = {op: x.clone() for op in distributed.ReduceOp}
        for op, result in results.items():
            distributed.all_reduce(result, op)
        gathered, last = [pliant.empty_like(x) for _ in range(SIZE)], x.T.clone()
        distributed.all_gather(gathered, x)
        distributed.barrier()
        distributed.broadcast(last.T, SIZE - 1)
        return *results.values(), pliant.stack(gathered), last.T

    def lazily(x):
        with pliant.lazy():
            return exchange(x + 0)

    compiled = pliant.compile(exchange)
    for run, dtype in [(exchange, pliant.bfloat16), (lazily, pliant.float64), (compiled, pliant.float32)]:
        for rows in (3, 0, 1):
            each = pliant.stack([pliant.arange(rows * 2.0).view(rows, 2) * (-2) ** rank for rank in range(SIZE)])
            each[-1, :1, 0] = float("nan")
            each = each.to(dtype)
            expected = each.sum(0), each.mean(0), each.prod(0), each.amin(0), each.amax(0), each, each[-1]
            assert_close(run(each[RANK]), expected, equal_nan=True)
    assert compiled.compile_count == 1
    for value, expected in [(RANK == 0, True), (RANK + 1, TOTAL), (1j * (RANK + 1), 1j * TOTAL)]:
        tensor = pliant.tensor(value)
        distributed.all_reduce(tensor)
        assert tensor.item() == expected
    objects = [{"from": RANK}]
    distributed.broadcast_object_list(objects, src=SIZE - 1)
    assert objects == [{"from": SIZE - 1}]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 4)
        self.head = nn.Linear(4, 11)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("offset", pliant.randn(4))

    def forward(self, tokens):
        return self.head((self.embedding(tokens) + self.offset).tanh()).values()


def training():
    """Ranks hold different numbers of tokens, even none, and end where one process does on the joined batches."""
    pliant.manual_seed(0)
    lengths = [9, 1, 1, 12, 3, 0, 4, 5, 12, 2]
    data = [pliant.randint(11, (length,)) for length in lengths]

    def train(model, wrap, mean, compile_step, **place):
        optimizer = pliant.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
        model = wrap(model)

        def step(tokens):
            optimizer.zero_grad()
            total = nn.functional.cross_entropy(model(tokens), (tokens.values() + 1) % 11, reduction="sum")
            loss = mean(total, tokens.values().shape[0])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        step = pliant.compile(step, disable=not compile_step)
        sampler = TokenBalancedBatchSampler(lengths, 12, shuffle=False, **place)
        batches = list(DataLoader(data, batch_sampler=sampler, collate_fn=jagged_collate))
        losses = [step(batch) for batch in batches]
        assert getattr(step, "compile_count", 1) == 1
        return pliant.stack(losses), [batch.values().numel() for batch in batches]

    pliant.manual_seed(0)
    alone = Tagger()
    expected, _ = train(alone, lambda model: model, lambda total, count: total / count, False, num_replicas=1, rank=0)

    def parallel(model):
        return DistributedDataParallel(model, bucket_cap_mb=200 / 2**20)

    def compiled(model):
        return pliant.compile(parallel(model))

    for wrap, compiling_ranks in [(parallel, ()), (compiled, ()), (parallel, (0, 1)), (parallel, (0,))]:
        pliant.manual_seed(RANK)
        model = Tagger()
        losses, counts = train(model, wrap, distributed.mean_over_ranks, RANK in compiling_ranks)
        assert RANK == 0 or 0 in counts
        assert_close(losses, expected)
        assert_close(model.state_dict(), alone.state_dict())
        assert model.unused.weight.grad is None
        bits = [None] * SIZE
        distributed.all_gather_object(bits, [x.detach().numpy().tobytes() for x in model.parameters()])
        # A compiled optimizer rounds differently from an eager one.
        assert len(set(map(tuple, bits))) == 1 or compiling_ranks == (0,)


def buckets():
    """A compiled step sends the gradients in as few messages as fit `bucket_cap_mb`."""
    for cap, messages in [(25, 1), (80 / 2**20, 2), (0, 4)]:
        model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), bucket_cap_mb=cap)
        step = pliant.compile(lambda model, x: model(x).sum().backward())
        assert str(step.explain(model, pliant.ones(4))).count("= all_reduce(") == (messages if SIZE > 1 else 0)


def accumulation():
    """Gradients add up under no_sync, a layer that one rank skips is averaged, and buffers follow rank 0."""
    for is_compiled in (False, True):
        pliant.manual_seed(0)
        layers = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)]).double()
        replicas = [copy.deepcopy(layers) for _ in range(SIZE)]
        model = DistributedDataParallel(layers)
        inputs = pliant.randn(SIZE, 3, 4, 2, dtype=pliant.float64)

        def backward(layers, x, is_deep):
            (layers[1](layers[0](x)) if is_deep else layers[0](x)).sin().sum().backward()

        for rank, replica in enumerate(replicas):
            for x in inputs[rank]:
                backward(replica, x, rank == 0)
        step = pliant.compile(backward, disable=not is_compiled)
        with model.no_sync():
            step(layers, inputs[RANK, 0], RANK == 0)
            step(layers, inputs[RANK, 1], RANK == 0)
        step(layers, inputs[RANK, 2], RANK == 0)
        for parameter, *copies in zip(layers.parameters(), *(replica.parameters() for replica in replicas)):
            assert_close(parameter.grad, sum(x.grad for x in copies if x.grad is not None) / SIZE)
        assert_close(list(layers.buffers()), list(replicas[0].buffers()))


def an_arm_that_some_ranks_take():
    """Its parameters have a gradient on every rank if any rank took it, and otherwise on none."""
    layers = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1, bias=False)])
    model = DistributedDataParallel(layers)

    @pliant.compile
    def step(x):
        model.zero_grad()
        y = layers[0](x)
        if x.sum() > 0:
            y = y + layers[1](x)
        y.sum().backward()

    step(pliant.tensor([1.0 if RANK == 0 else -1.0]))
    assert layers[1].weight.grad.item() == 1 / SIZE
    step(pliant.tensor([-1.0]))
    assert layers[1].weight.grad is None
    assert step.compile_count == 1


def later_changes():
    """A copy of the wrapper works too, and so does a parameter that was frozen when it was built."""
    model = copy.deepcopy(DistributedDataParallel(nn.Linear(1, 1).requires_grad_(False)))
    assert not model.module.weight.requires_grad
    model.requires_grad_().double()
    model(pliant.tensor([RANK + 1.0]).double()).sum().backward()
    assert model.module.weight.grad.item() == TOTAL / SIZE
    model.module.bias = nn.Parameter(pliant.zeros(1))
    assert "bias is new" in raised(model, pliant.ones(1))


def recompiles():
    """Guards after a collective miss on one rank only, and hints run it while tracing."""

    @pliant.compile
    def step(x, flag, rows):
        first, second = x.clone(), x.clone()
        distributed.all_reduce(first)
        distributed.all_reduce(second if RANK else first * 0 + x)
        by_data = pliant.ones(1, dtype=pliant.int32 if (first * flag).sum() > 0 else pliant.int64)
        by_size = pliant.ones(1, dtype=pliant.int32 if rows.shape[0] > 2 else pliant.int64)
        distributed.all_reduce(first)
        return first, by_data.dtype is pliant.int32, by_size.dtype is pliant.int32

    for count, (flag, rows) in enumerate([(1, 1), (-1, 1), (1, 5), (-1, 5), (1, 1), (-1, 5)], 1):
        flag, rows = (flag, rows) if RANK == 0 else (1, 1)
        total, *choices = step(pliant.tensor([count * (RANK + 1.0)]), pliant.tensor(flag), pliant.zeros(rows))
        assert total.item() == count * TOTAL * SIZE
        assert choices == [flag > 0, rows > 2]
    assert step.compile_count == (4 if RANK == 0 else 1)
    if RANK == 1:
        assert "only a real call" in raised(step.explain, pliant.ones(1), pliant.tensor(1), pliant.zeros(1))


def equal_calls_are_not_merged():
    @pliant.compile
    def wait_twice(x):
        distributed.barrier()
        distributed.barrier()
        return x + 1

    (wait_twice if RANK == 0 else wait_twice.__wrapped__)(pliant.ones(1))


def a_branch_holds_a_collective():
    @pliant.compile
    def step(x):
        x = x.clone()
        if x.sum() > 0:
            distributed.all_reduce(x)
        return x

    assert [step(pliant.tensor([sign * (RANK + 1.0)])).item() for sign in (1, -1, 1)] == [TOTAL, -RANK - 1, TOTAL]


def a_failed_check_is_explained():
    """The interpreter runs the graph again for the message, on one rank."""

    @pliant.compile
    def look_up(x, index):
        x = x.clone()
        distributed.all_reduce(x)
        return x[index]

    assert look_up(pliant.ones(3), pliant.tensor([1])).item() == SIZE
    if RANK == 0:
        assert "IndexError" in (message := raised(look_up, pliant.ones(3), pliant.tensor([77]))) and "77" in message
    else:
        assert look_up(pliant.ones(3), pliant.tensor([2])).item() == SIZE


def a_call_runs_uncompiled():
    """The trace has run the collective for a hint by the time that it turns out to be of no use."""

    @pliant.compile
    def step(x):
        x = x.clone()
        distributed.all_reduce(x)
        weight = nn.Parameter(pliant.ones(int(x.item())))
        return weight, weight * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weight, _ = (step if RANK == 0 else step.__wrapped__)(pliant.tensor(RANK + 1))
    assert weight.shape == (TOTAL,) and len(caught) == (RANK == 0)


def mismatches():
    if SIZE > 1:
        message = raised(distributed.all_reduce, pliant.ones(RANK + 1))
        assert "float32[1]" in message and "float32[2]" in message
        assert "weight: pliant.float32[2, 1]" in raised(DistributedDataParallel, nn.Linear(1, RANK + 1))


def messages_in_pieces():
    with mock.patch.object(distributed.transport, "_LARGEST_MESSAGE", 20):
        collectives()
        texts = [None] * SIZE
        distributed.all_gather_object(texts, "rank" * 50 * RANK)
    assert texts == ["rank" * 50 * rank for rank in range(SIZE)]


def one_rank_raises():
    if RANK == 1:
        raise ValueError("a bad batch on this rank")
    distributed.barrier()


def one_rank_exits():
    if RANK == 1:
        sys.exit(3)
    distributed.barrier()


for name in sys.argv[1:]:
    globals()[name]()
    assert_in_step()
    sys.stdout.write(f"rank {RANK} of {SIZE} passed {name}\n")
    sys.stdout.flush()
distributed.destroy_process_group()
assert SIZE > 1 or "mpi4py" not in sys.modules
