"""Deadlines and timeouts when the wall clock is set, the machine sleeps or the job is suspended."""

import contextlib
import json
import subprocess
import time

import pytest
from harness import BIN, ENDLESS, muonctl, wait_for
from ranks import freeze, thaw
from terminal import Terminal

HOUR = 3600


class Clock:
    """The clocks of the processes that are given `environment`."""

    def __init__(self, folder):
        self.link = folder / "clock"
        library = BIN.parent / "tests/lib/libshifted_clock.so"
        self.environment = {"LD_PRELOAD": str(library), "SHIFTED_CLOCK": str(self.link)}

    def shift(self, step=0, slept=0, stopped=0):
        self.link.with_suffix(".new").symlink_to(f"{step} {slept} {stopped}")
        self.link.with_suffix(".new").replace(self.link)


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


def start_with_deadline(run, form, seconds, environment):
    date = int(time.time()) + seconds
    flags = {"seconds": ["--deadline", seconds], "date": ["--deadline", date], "slurm": []}[form]
    slurm = {"SLURM_JOB_END_TIME": str(date)} if form == "slurm" else {}
    daemon = run.start(*flags, env=environment | slurm)
    wait_for(lambda: "saved step" in daemon.log, "the save that is timed")
    return daemon


def assert_goes_on(daemon):
    daemon.wait_until("running", step=daemon.run.ctl("status")["step"] + 5)


@contextlib.contextmanager
def suspended(daemon):
    freeze(daemon)
    yield
    thaw(daemon)


@pytest.mark.parametrize("form", ["seconds", "date", "slurm"])
def test_a_step_of_the_wall_clock_moves_no_deadline_and_sleep_counts(new_run, clock, form):
    run = new_run(ENDLESS)
    daemon = start_with_deadline(run, form, HOUR, clock.environment)
    clock.shift(step=2 * HOUR)
    assert run.ctl("status")["time"] > time.time() + HOUR
    assert_goes_on(daemon)
    clock.shift(step=-2 * HOUR, slept=HOUR)
    assert "the deadline is near" in daemon.wait(75)


@pytest.mark.parametrize("form", ["seconds", "slurm"])
def test_a_suspension_is_no_slow_step_or_save_and_moves_only_slurms_end(new_run, clock, form):
    run = new_run(ENDLESS | {"checkpoint.every_steps": 1})
    daemon = start_with_deadline(run, form, HOUR, clock.environment)
    for minutes in (25, 50):
        with suspended(daemon):
            clock.shift(stopped=60 * minutes)
        assert_goes_on(daemon)
    with suspended(daemon):
        clock.shift(stopped=2 * HOUR)
    if form == "slurm":
        assert_goes_on(daemon)
        clock.shift(stopped=2 * HOUR, slept=HOUR)
    assert "the deadline is near" in daemon.wait(75)


def record(run_dir, state, skew=0):
    """What a daemon on another machine would write, whose clock is ahead by `skew`."""
    status = {"state": state, "step": 1, "time": time.time() + skew}
    (run_dir / "draft").write_text(json.dumps(status))
    (run_dir / "draft").replace(run_dir / "status.json")


def test_wait_tells_new_records_from_old_without_the_wall_clock(tmp_path):
    record(tmp_path, "running", skew=HOUR)
    muonctl("--run-dir", tmp_path, "--timeout", 0.2, "wait", "running", expect=4)

    command = [BIN / "muonctl", "--run-dir", tmp_path, "--timeout", "20", "wait"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        wait_for(lambda: record(tmp_path, "failed", skew=-HOUR) or waiting.poll())
        assert waiting.returncode == 1 and "has failed" in waiting.stderr.read()


def test_watch_times_a_silence_without_the_wall_clock(tmp_path, clock):
    record(tmp_path, "running")
    command = [BIN / "muonctl", "watch", "--run-dir", tmp_path, "--every", 0.05]
    with Terminal(command, **clock.environment) as terminal:
        terminal.wait_for("running")
        clock.shift(step=2 * HOUR)
        record(tmp_path, "starting")
        assert "no sign" not in terminal.wait_for("starting", "checkpoint")
        clock.shift(step=-2 * HOUR, slept=HOUR + 30)
        terminal.wait_for("no sign of the daemon for 1h 0")
