"""Processes that make a loader's batches ahead of time.

Each worker answers its requests in order, and the loader visits the workers in turn. So the order of batches needs no
numbers, and batch `i` of an indexed dataset comes from worker `i % num_workers`, as in PyTorch.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import pickle
import queue
import random
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Self

import numpy as np

import pliant
from pliant.core.state import setting
from pliant.sizes.scope import using_scope
from pliant.utils.data.fetching import Fetcher, WorkerInfo, become_worker

# How often a worker looks whether its parent still lives, and how long a parent lets workers finish their batches.
_PATIENCE_SECONDS = 2

# A pickle, and then the memory of each array in it. That goes straight into the array that the loader hands out.
Packed = Sequence[bytes]


class _Text(str):
    """A message that keeps its line breaks inside a `KeyError`, which shows the `repr` of its argument."""

    def __repr__(self) -> str:
        return str(self)


class _Failure(NamedTuple):
    """An exception in a worker. It travels as text, since many exceptions do not survive pickling."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: Exception, worker_id: int) -> Self:
        heading = f"Caught {type(error).__name__} in DataLoader worker process {worker_id}.\nOriginal "
        message = heading + "".join(traceback.format_exception(error))
        for kind in type(error).__mro__:
            with contextlib.suppress(Exception):
                pickle.dumps(kind)
                # A `StopIteration` from an indexed dataset would end the epoch without a word.
                if isinstance(kind(message), Exception) and kind not in (Exception, StopIteration):
                    return cls(kind, message)
        return cls(RuntimeError, message)


class _Exhausted:
    """The answer of a worker whose stream has ended."""


class _Restart:
    """The request to begin an epoch. It has no answer."""


def _packed(answer: object) -> Packed:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(answer, 5, buffer_callback=buffers.append)
    # The dataset may write to these arrays again before they have been sent.
    return [head, *(buffer.raw().tobytes() for buffer in buffers)]


def _send_answers(connection: Connection, answers: queue.SimpleQueue[Packed]) -> None:
    with contextlib.suppress(OSError), open(connection.fileno(), "wb", closefd=False) as stream:
        while parts := answers.get():
            connection.send((parts[0], [len(part) for part in parts[1:]]))
            stream.writelines(parts[1:])
            stream.flush()


def _receive_answer(connection: Connection) -> tuple[bytes, list[np.ndarray]]:
    head, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for rest in (buffer.data for buffer in buffers):
        while len(rest):
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return head, buffers


def _receive_requests(connection: Connection, requests: queue.SimpleQueue[bytes], is_done: threading.Event) -> None:
    # Other forked processes hold the parent's end too, so its death does not always close the connection.
    parent = os.getppid()
    with contextlib.suppress(OSError, EOFError):
        while os.getppid() == parent:
            if connection.poll(_PATIENCE_SECONDS):
                if not (request := connection.recv_bytes()):
                    break
                requests.put(request)
    is_done.set()
    requests.put(b"")
    time.sleep(_PATIENCE_SECONDS)
    os._exit(0)  # the dataset is stuck, and nobody wants its batch


def _seed(base_seed: int, worker_id: int) -> None:
    random.seed(base_seed + worker_id)
    pliant.manual_seed(base_seed + worker_id)
    # Python's generator is of NumPy's kind, and the same seed would give both the same stream.
    np.random.seed(np.random.SeedSequence([worker_id, base_seed % 2**32, base_seed >> 32, 0]).generate_state(4))


def _work(connection: Connection, fetcher: Fetcher, info: WorkerInfo, prepare: Callable[[int], object] | None) -> None:
    """The life of a worker. Threads do its sending and receiving, so that neither process waits for the other."""
    requests, answers, is_done = queue.SimpleQueue[bytes](), queue.SimpleQueue[Packed](), threading.Event()
    threading.Thread(target=_receive_requests, args=(connection, requests, is_done), daemon=True).start()
    threading.Thread(target=_send_answers, args=(connection, answers), daemon=True).start()
    # Ctrl-C reaches the parent too, which reports it.
    with contextlib.suppress(KeyboardInterrupt), setting(interpreter=None, autocast=None), using_scope(None):
        pliant.set_num_threads(1)
        _seed(info.seed - info.id, info.id)
        become_worker(info)
        stream: Iterator[object] | None = None
        while (request := requests.get()) and not is_done.is_set():
            try:
                if (drawn := pickle.loads(request)) is _Restart:
                    stream = None
                    continue
                if prepare is not None:
                    prepare(info.id)
                    prepare = None
                if fetcher.is_stream:
                    stream = iter(fetcher.source) if stream is None else stream
                    drawn = next(stream, _Exhausted)
                answers.put(_packed(drawn if drawn is _Exhausted else fetcher(drawn)))
            except Exception as error:
                answers.put(_packed(_Failure.of(error, info.id)))


class _Worker:
    """A worker as its parent sees it."""

    def __init__(self, process: BaseProcess, connection: Connection) -> None:
        self.process, self.connection = process, connection
        self.unanswered = 0

    def tell(self, request: object) -> None:
        # If the worker has died, waiting for its answer says so.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(pickle.dumps(request))


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked process has collected its copy of the loader
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.connection.send_bytes(b"")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        worker.process.join()
        worker.connection.close()


class Settings(NamedTuple):
    """The arguments of a `DataLoader` that concern its workers."""

    num_workers: int
    context: BaseContext
    prepare: Callable[[int], object] | None
    prefetch: int
    timeout: float
    in_order: bool
    is_persistent: bool


class WorkerBatches(Iterator[object]):
    """The batches of an epoch. The workers stop at its end, unless they are persistent, or when this is dropped."""

    def __init__(self, fetcher: Fetcher, settings: Settings, base_seed: int) -> None:
        self._fetcher, self._settings = fetcher, settings
        self._workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        for worker_id in range(settings.num_workers):
            ours, theirs = settings.context.Pipe()
            info = WorkerInfo(worker_id, settings.num_workers, base_seed + worker_id, fetcher.dataset)
            arguments = theirs, fetcher.for_worker(), info, settings.prepare
            process = settings.context.Process(target=_work, args=arguments, daemon=True)  # type: ignore[attr-defined]
            with theirs:
                process.start()
            self._workers.append(_Worker(process, ours))
        self.restart()

    @property
    def is_running(self) -> bool:
        """Whether the workers can serve another epoch."""
        return self._stop.alive

    def restart(self) -> Self:
        """Begin an epoch, and drop what is left of the one before."""
        for worker in self._workers:
            while worker.unanswered:
                self._answer([worker])
            worker.tell(_Restart)
        self._draws = itertools.repeat(None) if self._fetcher.is_stream else iter(self._fetcher.source)
        for worker in self._workers * self._settings.prefetch:
            self._ask(worker)
        self._turns = collections.deque(worker for worker in self._workers if worker.unanswered)
        return self

    def _ask(self, worker: _Worker) -> None:
        for drawn in itertools.islice(self._draws, 1):
            worker.tell(drawn)
            worker.unanswered += 1

    def _answer(self, workers: list[_Worker]) -> tuple[_Worker, bytes, list[np.ndarray]]:
        """The next answer from any of `workers`, still pickled."""
        timeout = self._settings.timeout
        signals = [each for worker in workers for each in (worker.connection, worker.process.sentinel)]
        if not (ready := wait(signals, timeout or None)):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds; raise timeout, or pass 0 for no limit")
        worker = next(each for each in workers if each.connection in ready or each.process.sentinel in ready)
        try:
            if not worker.connection.poll():
                raise EOFError
            answer = _receive_answer(worker.connection)
        except BaseException as error:
            # Half an answer may have been read, so nothing more can be.
            self._turns.clear()
            self._stop()
            if not isinstance(error, EOFError | ConnectionError):
                raise
            raise RuntimeError(
                f"DataLoader worker (pid {worker.process.pid}) exited unexpectedly with code "
                f"{worker.process.exitcode}; -9 often means too little memory, and num_workers=0 shows a crash here"
            ) from None
        worker.unanswered -= 1
        return worker, *answer

    def __next__(self) -> object:
        while self._turns:
            worker, head, buffers = self._answer([self._turns[0]] if self._settings.in_order else list(self._turns))
            self._turns.remove(worker)
            answer = None
            try:
                answer = pickle.loads(head, buffers=buffers)
            finally:
                if answer is not _Exhausted:
                    self._ask(worker)
                    self._turns.extend([worker] if worker.unanswered else [])
            if isinstance(answer, _Failure):
                raise answer.kind(_Text(answer.message))
            if answer is not _Exhausted:
                return answer
        if not self._settings.is_persistent:
            self._stop()
        raise StopIteration

    def __len__(self) -> int:
        return len(self._fetcher.source)  # type: ignore[arg-type]
