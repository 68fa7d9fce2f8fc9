"""Effects happen on every call, in order, with real values, and only if their arm is taken."""

import contextlib
import csv
import io
import itertools
import json
import logging
import math
import os
import pathlib
import queue
import sys
import tempfile
import threading
import types
import warnings

import numpy as np
from capture.scenarios import compiles, runs_as_python, sample

import pliant
from pliant import nn
from pliant.utils.checkpoint import checkpoint

LOSSES = 3.0, 0.5, 2.0, 0.25, 0.25


def logger_to_stdout():
    logger = logging.Logger("training")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    return logger


@compiles(1)
def test_a_training_step_that_reports(jit):
    model, history, logger = nn.Linear(2, 1).double(), [], logger_to_stdout()
    optimizer = pliant.optim.SGD(model.parameters(), 0.1)

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        print("shape", x.shape, tuple(x.shape), f"loss {loss:.3f}", sep="|")
        history.append({"rows": len(x), "loss": loss.item()})
        if loss > 0.2:
            logger.warning("%d rows gave %.2f", len(x), loss.item())
        print(json.dumps({"rows": x.shape[0]}), "%.1f" % loss.item(), str(x.argmax(1).tolist()))  # noqa: UP031

    for rows in (3, 1, 6, 2):
        step(sample(rows, 2))
        yield history, model.weight


@compiles(1)
def test_an_effect_sees_values_as_they_were_then(jit):
    @jit
    def function(x):
        y, items = x * 2, [len(x)]
        print(y, items)
        y.add_(1)
        items.append(0)
        print(y, items)

    for rows in (2, 3):
        yield function(pliant.arange(float(rows)))


@compiles(1)
def test_a_level_that_changes_between_calls(jit):
    logger = logger_to_stdout()
    function = jit(lambda x: logger.info("sum %s", x.sum().item()))
    for level in (logging.WARNING, logging.INFO, logging.ERROR):
        logger.setLevel(level)
        yield function(pliant.ones(level))


@compiles(2)
def test_files_are_written_only_in_the_arm_that_is_taken(jit):
    with tempfile.TemporaryDirectory() as folder:
        log, stale = pathlib.Path(folder, "log"), pathlib.Path(folder, "stale")
        stale.touch()

        @jit
        def function(loss):
            if loss < 1:
                with open(log, "a") as file:
                    file.write(f"{loss.item()}\n")
            if loss < 0.3:
                stale.unlink(missing_ok=True)

        for loss in LOSSES:
            function(pliant.tensor(loss))
            yield log.exists() and log.read_text(), stale.exists()


@compiles(2)
def test_the_best_checkpoint_is_kept(jit):
    with tempfile.TemporaryDirectory() as folder:
        path, weight, best = os.path.join(folder, "best.pt"), pliant.zeros(1), types.SimpleNamespace(loss=math.inf)

        @jit
        def function(loss):
            weight.add_(1)
            if loss < best.loss:
                best.loss = loss.item()
                pliant.save({"weight": weight}, path)

        for loss in LOSSES:
            function(pliant.tensor(loss))
            yield pliant.load(path), best.loss


@compiles(1)
def test_other_sinks(jit):
    stream, jobs, stop = io.StringIO(), queue.Queue(), threading.Event()
    table = csv.writer(stream)

    @jit
    def function(loss):
        table.writerow(["loss", loss.item()])
        jobs.put(loss * 2)
        if loss < 0.3:
            stop.set()

    for loss in LOSSES:
        function(pliant.tensor(loss))
        yield stream.getvalue(), jobs.get_nowait(), stop.is_set()


@compiles(1)
def test_a_warning_comes_from_each_call_that_earns_it(jit):
    @jit
    def function(loss):
        if loss > 1:
            warnings.warn(f"{loss.item()} is large", stacklevel=1)
        return loss + 1

    for loss in LOSSES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function(pliant.tensor(loss))
        yield [(str(each.message), each.filename) for each in caught]


@compiles(1)
def test_an_exit_happens_only_when_it_is_due(jit):
    @jit
    def function(loss):
        if not math.isfinite(loss.item()):
            print("giving up")
            sys.exit(3)
        return loss * 2

    for loss in (1.0, math.inf, 2.0):
        try:
            yield function(pliant.tensor(loss))
        except SystemExit as stop:
            yield stop.code


@compiles(1)
def test_the_statements_of_the_arm_that_raises_happen(jit):
    state = types.SimpleNamespace(failed=0, done=0)

    @jit
    def function(loss):
        if loss > 1:
            state.failed += 1
            raise FloatingPointError(f"{loss.item()}")
        state.done += 1

    for loss in LOSSES[1:]:
        with contextlib.suppress(FloatingPointError):
            function(pliant.tensor(loss))
        yield vars(state)


@compiles(1)
def test_a_loop_prints_each_step(jit):
    @jit
    def function(x):
        total = x.new_zeros(())
        for position, value in enumerate(x):
            total = total + value
            print(position, f"{total.item():.3f}")
        return total

    for rows in (3, 5, 1):
        yield function(sample(rows))


@compiles(2)
def test_hooks_keep_what_they_see(jit):
    model, features, norms = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double(), {}, []
    model[1].register_forward_hook(lambda module, inputs, output: features.update(hidden=output.detach()))
    model[0].weight.register_hook(lambda grad: norms.append(grad.norm().item()))
    step = jit(lambda x: model(x).sum().backward())
    for rows in (3, 1, 4):
        step(sample(rows, 2))
        yield features, norms


@runs_as_python
def test_a_result_of_an_effect_is_the_real_one(jit):
    stream = io.StringIO()
    function = jit(lambda x: x * stream.write("ab") + stream.tell())
    for _ in range(3):
        yield function(pliant.ones(1))


@runs_as_python
def test_an_arrays_file_is_read_again(jit):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "scale.npy")
        function = jit(lambda x: x * float(np.load(path)))
        for scale in (2.0, 3.0):
            np.save(path, scale)
            yield function(pliant.ones(1))


@compiles(2)
def test_a_checkpointed_function_has_its_effects_twice(jit):
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).double(), []
    model[0].register_forward_hook(lambda *ignored: calls.append(1))
    step = jit(lambda x: checkpoint(model, x, use_reentrant=False).sin().sum().backward())
    for rows in (3, 5, 4):
        step(sample(rows, 2))
        yield calls, model.state_dict(), model[0].weight.grad, pliant.rand(1)


@runs_as_python
def test_a_checkpointed_function_has_its_effects_again_in_a_later_backward_pass(jit):
    model = nn.BatchNorm1d(2).double()
    loss = jit(lambda x: checkpoint(model, x, use_reentrant=False).sin().sum())
    for rows in (3, 5):
        loss(sample(rows, 2)).backward()
        yield model.state_dict(), model.weight.grad


@compiles(1)
def test_filters_hold_for_the_warnings_of_their_block(jit):
    @jit
    def function(x):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.warn("first", FutureWarning, stacklevel=1)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "sec")
                warnings.warn("second", stacklevel=1)
                if x.sum() > 0:
                    x = nn.functional.softmax(x)
            warnings.warn("second again", stacklevel=1)
        warnings.warn("last", FutureWarning, stacklevel=1)
        return x

    for sign in (1, -1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield function(sign * pliant.ones(2)), [str(each.message) for each in caught]


@compiles(1)
def test_a_checkpointed_function_may_change_state_that_it_puts_back(jit):
    model, setting = nn.Linear(2, 2).double(), {"scale": None}

    def scaled(x):
        before, setting["scale"] = setting["scale"], 3
        result = model(x) * setting["scale"]
        setting["scale"] = before
        return result

    loss = jit(lambda x: checkpoint(scaled, x, use_reentrant=False).sin().sum())
    for rows in (3, 5):
        loss(sample(rows, 2)).backward()
        yield dict(setting), model.weight.grad


@compiles(1)
def test_a_generator_may_be_left_inside_a_try_that_closing_it_does_not_run(jit):
    def entries():
        try:
            yield 2
            yield 3
        except IndexError:
            yield 0

    yield jit(lambda x: x * next(entries()))(sample(3))


@compiles(1)
def test_arrays_that_are_only_kept_or_shown(jit):
    kept = []

    @jit
    def function(x):
        y = x.sign()
        kept.append(y.detach().cpu().numpy())
        print(y.numpy())
        return y

    for rows in (2, 3):
        function(sample(rows)).add_(1)
        yield kept


@runs_as_python
def test_an_array_that_is_written_reaches_its_tensor(jit):
    @jit
    def function(x):
        np.copyto((y := x * 2).numpy(), 5.0)
        return y + 1

    yield function(sample(2))


@compiles(1)
def test_paths_chains_and_exit_stacks(jit):
    folder = pathlib.Path("runs")

    @jit
    def function(x, step):
        with contextlib.ExitStack() as stack:
            stack.enter_context(pliant.no_grad())
            print((folder / "best").with_suffix(".pt"), folder / f"{step}.pt")
            return sum(itertools.chain.from_iterable([[x], [x * step]]))

    for rows in (2, 3):
        yield function(sample(rows), rows)
