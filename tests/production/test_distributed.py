import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pliant
from pliant import distributed
from pliant.utils.data import DataLoader, DistributedSampler, TokenBalancedBatchSampler, jagged_collate

PROGRAM = Path(__file__).with_name("ranks.py")
SCENARIOS = (
    *(
        "collectives",
        "training",
        "buckets",
        "accumulation",
        "later_changes",
        "an_arm_that_some_ranks_take",
        "recompiles",
        "mismatches",
    ),
    *("equal_calls_are_not_merged", "a_branch_holds_a_collective", "a_failed_check_is_explained"),
    *("a_call_runs_uncompiled", "messages_in_pieces"),
)
# The ranks talk over shared memory and loopback only.
LAUNCHER = [
    str(Path(sys.executable).with_name("mpiexec")),
    *("-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1", "-n", "2"),
]
LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "MPIEXEC_TIMEOUT": "240"}


@functools.cache
def run(ranks, *arguments):
    command = [*(LAUNCHER if ranks == 2 else ()), sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | LOCAL, capture_output=True, text=True, timeout=300)


def test_two_ranks():
    job = run(2, PROGRAM, *SCENARIOS)
    assert job.returncode == 0, job.stdout + job.stderr
    expected = [f"rank {rank} of 2 passed {name}" for name in SCENARIOS for rank in (0, 1)]
    assert sorted(job.stdout.splitlines()) == sorted(expected)


def test_the_same_program_runs_as_one_process_without_mpi():
    job = run(1, PROGRAM, "collectives", "training", "accumulation")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("rank 0 of 1 passed") == 3


@pytest.mark.parametrize(
    ("scenario", "message"),
    [("one_rank_raises", "ValueError: a bad batch on this rank"), ("one_rank_exits", "the end of the program")],
)
def test_a_failure_on_one_rank_ends_the_job(scenario, message):
    job = run(2, PROGRAM, scenario)
    assert job.returncode != 0
    assert message in job.stderr


def test_a_script_for_torchrun_finds_its_place_under_a_launcher_only(tmp_path):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    (tmp_path / "script.py").write_text(f"import os; os.write(1, b'%a\\n' % [os.environ.get(x) for x in {names}])")
    found = [sorted(run(ranks, "-m", "pliant.run", tmp_path / "script.py").stdout.splitlines()) for ranks in (1, 2)]
    assert found == [[str([None] * 4)], ["['0', '0', '2', '2']", "['1', '1', '2', '2']"]]


def test_a_launch_without_mpi4py_is_refused():
    program = "import sys, pliant; sys.modules['mpi4py'] = None; pliant.distributed.init_process_group()"
    assert "`distributed` extra" in run(2, "-c", program).stderr


@pytest.fixture
def group():
    distributed.init_process_group("gloo", "env://", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


def test_a_collective_needs_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        distributed.barrier()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: distributed.init_process_group(), ValueError),
        (lambda: distributed.all_reduce([1.0]), TypeError),
        (lambda: distributed.all_reduce(pliant.ones(1), "sum"), TypeError),
        (lambda: distributed.all_reduce(pliant.tensor([1]), distributed.ReduceOp.AVG), ValueError),
        (lambda: distributed.all_reduce(pliant.ones(1), async_op=True), NotImplementedError),
        (lambda: distributed.broadcast(pliant.ones(1), 1), ValueError),
        (lambda: distributed.all_gather([], pliant.ones(1)), ValueError),
        (lambda: distributed.all_gather([pliant.ones(2)], pliant.ones(1)), RuntimeError),
        (lambda: distributed.all_gather([pliant.tensor([1])], pliant.ones(1)), ValueError),
        (lambda: distributed.mean_over_ranks(pliant.ones(2), 2), ValueError),
    ],
)
def test_bad_arguments_raise(group, call, error):
    with pytest.raises(error):
        call()


def test_objects_are_exchanged_as_python(group):
    gathered = [None]
    with pytest.warns(pliant.RecompileWarning, match="all_gather_object"):
        pliant.compile(lambda: distributed.all_gather_object(gathered, 7))()
    assert gathered == [7]


@pytest.mark.parametrize(("count", "drop_last"), [(10, False), (10, True), (1, False), (0, False), (9, False)])
def test_the_sampler_deals_as_pytorch_does(count, drop_last):
    from torch.utils.data import DistributedSampler as Reference

    for rank in range(3):
        ours, theirs = (kind(range(count), 3, rank, False, 0, drop_last) for kind in (DistributedSampler, Reference))
        assert (list(ours), len(ours), ours.total_size) == (list(theirs), len(theirs), theirs.total_size)


def test_tokens_are_balanced_and_each_sample_comes_once():
    lengths = [(7 * index) % 23 for index in range(200)]
    samplers = [TokenBalancedBatchSampler(lengths, 300, num_replicas=3, rank=rank) for rank in range(3)]
    first = list(samplers[0])
    for sampler in samplers:
        sampler.set_epoch(1)
    steps = list(zip(*samplers, strict=True))
    assert len(steps) == len(samplers[0]) and list(samplers[0]) != first
    assert sorted(index for parts in steps for part in parts for index in part) == list(range(200))
    for parts in steps:
        loads = [sum(lengths[index] for index in part) for part in parts]
        assert sum(loads) <= 300 and max(loads) - min(loads) <= max(lengths)


def test_an_empty_part_keeps_the_fields_of_a_batch():
    data = [{"tokens": pliant.ones(3, 2), "pair": (1, "name")}]
    (batch,) = DataLoader(data, batch_sampler=[[]], collate_fn=jagged_collate)
    assert batch["tokens"].values().shape == (0, 2) and batch["tokens"].offsets().tolist() == [0]
    assert batch["pair"][0].shape == (0,) and batch["pair"][1] == ()
