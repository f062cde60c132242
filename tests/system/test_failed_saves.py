"""A failed save harms neither the training nor the earlier checkpoints."""

import contextlib
import errno
import os
import shutil
import subprocess

import pytest
from harness import ENDLESS, assert_same_run
from ranks import failing_writes

KEYS = ENDLESS | {"checkpoint.keep": 1}


def staged(run):
    return list(run.dir.glob("staging/*/*"))


def assert_save_fails(run, cause):
    before = run.names()
    assert cause in run.ctl("checkpoint", expect=1)
    assert cause in run.ctl("status")["save_error"]
    assert run.names() == before
    assert staged(run) == []


def assert_recovers(run, daemon, new_run):
    """It trains on, saves again, and ends as if nothing had happened."""
    daemon.wait_until("running", step=run.ctl("resume")["step"] + 2)
    run.ctl("checkpoint")
    assert run.ctl("status")["save_error"] is None
    end = run.ctl("stop")["step"]
    daemon.wait()
    steady = new_run(KEYS)
    steady.train("--until", end)
    assert_same_run(run, steady)


@pytest.mark.parametrize(("rank", "background"), [(0, True), (2, True), (1, False)])
def test_a_failure_on_one_rank_fails_the_save_on_all(new_run, rank, background):
    run = new_run(KEYS | {"checkpoint.background": background})
    run.train("--until", 2)
    daemon = run.start("--paused", ranks=3)
    daemon.wait_until("paused")
    with failing_writes(daemon, rank):
        assert_save_fails(run, f"rank-{rank:05}.safetensors: File too large")
    assert run.ctl("verify")["ok"]
    assert_recovers(run, daemon, new_run)


def test_a_failed_final_save_is_a_failed_run(new_run):
    run = new_run(KEYS)
    run.train("--until", 2)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=3)
    with failing_writes(daemon, 1):
        assert "the final save failed" in run.ctl("stop", expect=1)
        daemon.wait(1)
    assert "restored step 2" in run.train("--until", 3)


@pytest.mark.parametrize("folder", ["checkpoints", "staging"])
def test_a_folder_that_is_gone_is_made_again(new_run, folder):
    run = new_run(KEYS)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=1)
    shutil.rmtree(run.dir / folder)
    assert_save_fails(run, "No such file or directory")
    assert_recovers(run, daemon, new_run)


def test_the_whole_run_is_gone_for_a_while(new_run):
    run = new_run(KEYS)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=1)
    away = run.dir.rename(run.dir.with_name("away"))
    assert_save_fails(run, "No such file or directory")
    away.rename(run.dir)
    assert_recovers(run, daemon, new_run)


@pytest.fixture(params=["ext4", "tmpfs"])
def small_disk(request, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can mount a small file system")
    folder, image = tmp_path / "disk", tmp_path / "disk.img"
    folder.mkdir()
    commands = {
        "ext4": [["mkfs.ext4", "-qm0", image, "4M"], ["mount", "-o", "loop", image, folder]],
        "tmpfs": [["mount", "-t", "tmpfs", "-o", "size=2M", "tmpfs", folder]],
    }
    try:
        for command in commands[request.param]:
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot mount a small {request.param} here: {error}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    with path.open("ab", buffering=0) as file:
        for size in (65536, 1024, 1024):
            with pytest.raises(OSError) as caught:
                while file.write(bytes(size)):
                    continue
            assert caught.value.errno == errno.ENOSPC
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())


def test_a_full_disk(small_disk, new_run):
    run = new_run(KEYS)
    run.dir = small_disk / "run"
    run.train("--until", 2)
    daemon = run.start("--paused", ranks=2)
    daemon.wait_until("paused")
    fill(small_disk / "filler")
    run.ctl("resume")
    daemon.wait_until("running", step=50)  # more lines of metrics than their last block holds
    assert_save_fails(run, "No space left on device")
    run.ctl("pause")
    assert run.ctl("verify")["ok"]
    (small_disk / "filler").unlink()
    assert_recovers(run, daemon, new_run)


def shorten_lock(run):
    """The next owner's text will be longer, as it is whenever process ids gain a digit."""
    lock = run.dir / "lock"
    lock.write_text(lock.read_text().splitlines(keepends=True)[0])


def test_a_dead_save_that_filled_the_disk_does_not_block_the_restart(small_disk, new_run):
    run = new_run(KEYS)
    run.dir = small_disk / "run"
    run.train("--until", 2)
    (run.dir / "owner").unlink()  # as in a folder of the first release
    shorten_lock(run)
    dead = run.dir / "staging/0123456789abcdef/000002-step-3"
    dead.mkdir(parents=True)
    fill(dead / "rank-00000.safetensors")
    run.train("--until", 4)
    assert run.names() == ["000002-step-4"]
    assert not (run.dir / "dead").exists()
