"""What a running program shares with Python: host calls and the timeline."""

import os
import traceback

import numpy as np
import pytest

import pliant
from pliant.backends.cpu import host_calls, timeline


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_failed_host_call_leaves_no_frame_with_a_view_of_freed_memory(kind, monkeypatch):
    def look_at(operand):
        raise ArithmeticError

    def evaluate(primitive, operands, params):
        try:
            look_at(operands[0])
        except ArithmeticError as cause:
            raise kind from cause

    def callers_own(kept):
        raise LookupError

    transform, x = pliant.compile(lambda x: pliant.fft.fft(x * 2)), pliant.ones(8)
    transform(x)
    monkeypatch.setattr(host_calls, "evaluate", evaluate)
    try:
        callers_own("kept")
    except LookupError as earlier:
        with pytest.raises(kind) as raised:
            transform(x)
        assert earlier.__traceback__.tb_next.tb_frame.f_locals == {"kept": "kept"}
    frames = [
        frame for error in (raised.value, raised.value.__cause__) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    inside = [frame for frame in frames if frame.f_code.co_name in ("_carry_out", "evaluate", "look_at")]
    assert len(inside) == 4
    assert not any(frame.f_locals for frame in inside)


def test_the_timeline_skips_a_row_that_another_thread_has_only_claimed():
    double, x = pliant.compile(lambda x: x * 2), pliant.ones(8)
    for calls in (3, 1):
        with timeline.recording() as events:
            for _ in range(calls):
                double(x)
            timeline.log.count += 1
        assert len(events) == calls


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_during_a_recording_can_make_its_own():
    double, x = pliant.compile(lambda x: x * 2), pliant.from_numpy(np.ones(8))
    double(x)
    with timeline.recording():
        if (child := os.fork()) == 0:
            try:
                with timeline.recording() as events:
                    double(x)
                os._exit(len(events))
            finally:
                os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
