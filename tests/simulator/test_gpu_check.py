import gpu_check
from gpu_check import Stage


def test_a_stage_that_fails_or_hangs_fails_the_check_and_the_others_still_run(capfd):
    stages = {
        "fails": Stage(["-c", "raise SystemExit(1)"], 60),
        "hangs": Stage(["-c", "import time; time.sleep(600)"], 0.2),
        "works": Stage(["-c", "import os; assert os.environ['PLIANT_CUDA'] == '1'"], 60),
    }
    assert not gpu_check.check(stages)
    summary = capfd.readouterr().out.partition("== summary\n")[2].splitlines()
    assert [line.split()[1] for line in summary] == ["failed", "ran", "passed"]
    assert gpu_check.check({"works": stages["works"]})


def test_without_a_gpu_nothing_runs_on_the_simulator_instead(capfd, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu_check.check(gpu_check.STAGES)
    output = capfd.readouterr()
    assert "DriverError" in output.err and "== tests" not in output.out
