import inspect
import json

import pliant


@pliant.compile
def layer(x, weight):
    hidden = x @ weight
    return hidden.sum(0)


FIRST_LINE = inspect.getsourcelines(inspect.unwrap(layer))[1]
PRODUCT_LINE, SUM_LINE = (f"test_profiling.py:{FIRST_LINE + offset}" for offset in (2, 3))


def profile_of(runs):
    arguments = pliant.randn(50, 16), pliant.randn(16, 16)
    layer(*arguments)
    with pliant.profile() as profile:
        for _ in range(runs):
            layer(*arguments)
    layer(*arguments)
    return profile


def test_the_table_counts_the_runs_of_each_kernel_inside_the_block():
    heading, *rows = str(profile_of(3)).splitlines()
    assert heading.split()[0] == "share"
    assert {row.split()[2] for row in rows} == {"3"}
    (product,) = (row for row in rows if "matmul" in row)
    assert PRODUCT_LINE in product
    assert any(SUM_LINE in row for row in rows)
    shares = [float(row.split("%")[0]) for row in rows]
    assert shares == sorted(shares, reverse=True)
    assert abs(sum(shares) - 100) < 0.5


def test_the_chrome_trace_has_an_event_for_each_run_in_order(tmp_path):
    profile_of(2).export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(PRODUCT_LINE in event["args"]["line"] for event in events) == 2
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)
    starts = [event["ts"] for event in events]
    assert starts == sorted(starts)


def test_a_block_that_runs_nothing_has_only_a_heading():
    assert len(profile_of(0).table().splitlines()) == 1
