"""Which checkpoints stay: after changes to the training or to the bits, and on a full disk."""

import shutil

import pytest
from harness import assert_same_run, assert_undisturbed, wait_for
from test_damage import flip
from test_failed_saves import shorten_lock, small_disk  # noqa: F401
from test_file_systems import played
from test_saving import steps_kept

EVERY_2 = {"checkpoint.every_steps": 2, "train.steps": 40}


def paused(run, *flags, **options):
    daemon = run.start("--paused", *flags, **options)
    daemon.wait_until("paused")
    return daemon


def pinned(run):
    return [name for name in run.names() if (run.dir / "checkpoints" / name / "pinned").exists()]


def test_sets_at_one_step_prune_no_earlier_step(new_run):
    run = new_run(EVERY_2)
    run.train("--until", 6)
    before = run.names()
    paused(run, ranks=2)
    for rate in range(1, 8):
        run.ctl("set", f"muon.lr=0.00{rate}")
    assert run.names()[:3] == before
    assert steps_kept(run) == [2, 4, 6, 6, 6, 6]
    run.ctl("resume", "--from", before[0], "--paused")


def change_by_set(run):
    paused(run)
    run.ctl("set", "muon.lr=0.5")
    run.ctl("set", "adamw.lr=0.5")
    run.ctl("stop")


def change_by_rewind(run):
    paused(run)
    run.ctl("resume", "--from", run.dir, "--skip-steps", 1, "--paused")
    run.ctl("stop")


def change_by_override(run):
    run.edit({"optimizer.muon.ns_steps": 3, "resume.override": ["ns_steps"]}).train("--until", 4)


@pytest.mark.parametrize("change", [change_by_set, change_by_rewind, change_by_override])
def test_the_checkpoint_before_a_change_stays_until_the_next_change(new_run, change):
    run = new_run(EVERY_2 | {"checkpoint.keep": 1})
    run.train("--until", 4)
    (before,) = run.names()
    change(run)
    run.daemons[-1].wait()
    run.train("--until", 8, ranks=2)
    run.edit({"checkpoint.every_steps": 1}).train("--until", 10)  # which changes no training
    assert (run.names()[0], steps_kept(run)) == (before, [4, 10])
    run.edit({"train.grad_clip": 2}).train("--until", 14)
    assert steps_kept(run) == [10, 14]


def test_the_source_of_a_rewind_past_data_can_be_tried_again(new_run):
    run = new_run(EVERY_2)
    run.train("--until", 6)
    source = run.names()[0]
    paused(run)
    for skip in (5, 4, 3, 2, 1):
        run.ctl("resume", "--from", source, "--skip-steps", skip, "--paused")
    assert run.checkpoint().manifest["data"]["samples"] == 3 * 11
    assert 6 in steps_kept(run)


def test_a_milestone_is_pinned_once(new_run):
    run = new_run({"checkpoint.keep_every": 4})
    run.train("--until", 4)
    paused(run)
    run.ctl("set", "muon.lr=0.5")
    assert pinned(run) == ["000001-step-4"]


def another_device(run):
    checkpoint = run.checkpoint()
    checkpoint.manifest["device"] = "cuda Some GPU, 100 SMs"
    checkpoint.write_manifest()


@pytest.mark.parametrize(
    "change",
    [
        another_device,
        lambda run: run.edit({"train.micro_batch_size": 3}),
        lambda run: run.edit({"optimizer.momentum_dtype": "bf16"}),
    ],
)
def test_a_restore_that_changes_the_bits_pins_its_checkpoint(new_run, change):
    run = new_run(EVERY_2 | {"checkpoint.keep": 1})
    run.train("--until", 2)
    run.edit({"train.zero_stage": 3}).train("--until", 4, ranks=2)
    change(run)
    run.train("--check")
    assert pinned(run) == []
    assert "the checkpoint is pinned" in run.train("--until", 8, ranks=2)
    run.train("--until", 10)
    assert (steps_kept(run), pinned(run)) == ([4, 10], ["000002-step-4"])


def test_a_rewind_that_changes_the_bits_pins_its_checkpoint_and_a_branch_does_not(new_run):
    run = new_run(EVERY_2)
    run.train("--until", 4)
    other = {"train.micro_batch_size": 3}
    new_run(EVERY_2 | other | {"resume.from": str(run.dir)}).train("--until", 5)
    assert pinned(run) == []
    paused(run.edit(other))
    run.ctl("resume", "--from", "000001-step-2", "--paused")
    assert pinned(run) == ["000001-step-2", "000002-step-4"]


def checkpoint_bytes(new_run, ranks=1):
    sample = new_run()
    sample.train("--until", 1, ranks=ranks)
    return sum(path.stat().st_size for path in sample.checkpoint().path.iterdir())


def quota(run, size):
    return played("quota", run.dir, ODD_QUOTA=str(int(size)))


@pytest.mark.parametrize(("ranks", "background"), [(1, True), (3, True), (2, False)])
def test_a_quota_of_3_7_checkpoints(new_run, ranks, background):
    run = new_run({"checkpoint": {"every_steps": 2, "keep": 3, "background": background}})
    log = run.train(ranks=ranks, env=quota(run, 3.7 * checkpoint_bytes(new_run, ranks)))
    assert "is not saved" not in log
    assert "000001-step-2 was pruned and the save was repeated" in log
    assert steps_kept(run) == [12, 14, 16]
    assert run.ctl("verify")["ok"]
    assert_undisturbed(run, new_run())


def test_a_disk_with_room_for_3_7_checkpoints(small_disk, new_run):  # noqa: F811
    run, steady = new_run({"checkpoint.every_steps": 2}), new_run()
    steady.train()
    run.dir = small_disk / "run"
    run.train("--until", 2)
    size = checkpoint_bytes(new_run)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - int(2.7 * size)))
    assert "is not saved" not in run.train()
    assert steps_kept(run) == [12, 14, 16]
    assert_same_run(run, steady)


def test_a_lack_of_room_spares_the_pinned_and_the_newest(new_run):
    run = new_run({"checkpoint": {"every_steps": 2, "keep": 9}})
    run.train("--until", 8)
    (run.dir / "checkpoints/000002-step-4/pinned").touch()
    paused(run, env=quota(run, 2.7 * checkpoint_bytes(new_run)))
    assert "Disk quota exceeded" in run.ctl("checkpoint", expect=1)
    assert steps_kept(run) == [4, 8]


def test_a_run_that_ends_without_room_waits_for_some(new_run):
    run = new_run()
    run.train("--until", 2)
    size = checkpoint_bytes(new_run)
    (run.dir / "filler").write_bytes(bytes(size))
    daemon = run.start(env=quota(run, 2.7 * size))
    wait_for(lambda: "Disk quota exceeded" in daemon.log, "the failure")
    (run.dir / "filler").unlink()
    daemon.wait()
    assert steps_kept(run) == [2, 16]


def test_a_lack_of_room_spares_the_newest_good_checkpoint(new_run):
    run = new_run({"checkpoint.every_steps": 2})
    run.train("--until", 6)
    shorten_lock(run)
    paused(run, env=quota(run, 2.7 * checkpoint_bytes(new_run)))
    flip(run.checkpoint().path / "rank-00000.safetensors", -1)
    assert "Disk quota exceeded" in run.ctl("checkpoint", expect=1)
    assert steps_kept(run) == [4, 6]


def test_a_diverging_run_that_lacks_room_keeps_a_healthy_checkpoint_and_can_rewind(new_run):
    run = new_run(EVERY_2 | {"train.max_skipped": 12})
    run.train("--until", 4)
    small = quota(run, 3.7 * checkpoint_bytes(new_run))
    run.edit({"optimizer.muon.lr": 1e25}).train(env=small, expect=70)
    assert steps_kept(run) == [4, 16, 17]
    paused(run.edit({"optimizer.muon.lr": 0.02}), env=small)
    assert run.ctl("resume", "--from", run.names()[0], "--paused")["step"] == 4


def test_a_rewind_without_room_spares_its_source(new_run):
    run = new_run(EVERY_2)
    run.train("--until", 6)
    paused(run, env=quota(run, 3.7 * checkpoint_bytes(new_run)))
    run.ctl("resume", "--from", 2, "--paused")
    assert steps_kept(run) == [2, 6, 2]


def test_a_reload_does_not_fall_back_from_a_damaged_checkpoint(new_run):
    run = new_run(EVERY_2)
    run.train("--until", 4)
    paused(run, ranks=2)
    flip(run.checkpoint().path / "rank-00000.safetensors", -1)
    assert run.edit({"train.grad_clip": 2}).ctl("reload")["step"] == 4
