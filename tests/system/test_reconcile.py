"""What a restore does when the checkpoint and the config differ: a test for each rule."""

import json
import shutil

import numpy as np
import pytest
from harness import ROOT, assert_same_run, make_text, muonctl, widen

LOCAL = {"optimizer.muon.orthogonalize": "local"}


def stopped_run(new_run, keys=None, ranks=1):
    run = new_run(keys)
    run.train("--until", 4, ranks=ranks)
    return run


def edited(run, change):
    """Apply `change` to the newest checkpoint's manifest."""
    checkpoint = run.checkpoint()
    change(checkpoint)
    checkpoint.write_manifest()
    return checkpoint


def restored(run, ranks=1):
    """The state that a restore arrives at, and the daemon's log."""
    daemon = run.start("--paused", ranks=ranks)
    daemon.wait_until("paused")
    run.ctl("checkpoint")
    run.ctl("stop")
    return run.checkpoint(), daemon.wait()


def assert_refused(run, status, *words):
    """Twice, and the checkpoints stay as they are."""
    before = run.names()
    for _ in range(2):
        log = run.train(expect=status)
        assert all(word in log for word in words), log
    assert run.names() == before


def narrowed(values, dtype):
    if dtype == "fp16":
        return values.astype("<f2").astype("<f4")
    bits = values.view("<u4")
    if dtype == "bf16":
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return bits.astype("<u4").view("<f4")


@pytest.mark.parametrize("saved", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("live", ["fp32", "bf16", "fp16"])
def test_momentum_dtypes(new_run, saved, live):
    # The low clip makes values so small that fp16 loses some.
    run = stopped_run(new_run, {"optimizer.momentum_dtype": saved, "train.grad_clip": 0.1})
    before = run.checkpoint()
    after, log = restored(run.edit({"optimizer.momentum_dtype": live}), ranks=2)
    changed = zeroed = 0
    for name, values in before.tensors.items():
        expected = narrowed(values, live) if name.endswith(".momentum") else values
        assert np.any(expected)
        assert after.tensors[name].tobytes() == expected.tobytes()
        changed += np.count_nonzero(expected != values)
        zeroed += np.count_nonzero((expected == 0) & (values != 0))
    assert (zeroed > 0) == (live == "fp16" != saved)
    if saved == live:
        assert "converted" not in log and "continues on the same bits" in log
    elif changed:
        assert f"from {saved} to {live} with rounding" in log and f"and {zeroed} of" in log
    else:
        assert f"from {saved} to {live} exactly" in log
    run.train()


def test_momentum_that_would_overflow(new_run):
    run = stopped_run(new_run)
    checkpoint = run.checkpoint()
    path = checkpoint.path / "rank-00000.safetensors"
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    del header["__metadata__"]
    text = json.dumps(header).encode()
    data = raw[start:-4] + np.float32(1e6).tobytes()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    edited(run, lambda c: c.manifest.update(files=[{"name": path.name}]))
    assert_refused(run.edit({"optimizer.momentum_dtype": "fp16"}), 78, "1 of its", "infinite")
    after, _ = restored(run.edit({"optimizer.momentum_dtype": "bf16"}))
    assert max(tensor.max() for tensor in after.tensors.values()) == widen(b"\x74\x49", "BF16")


def drop_mode(checkpoint):
    del checkpoint.group("muon")["orthogonalize"], checkpoint.group("muon")["blocks"]


@pytest.mark.parametrize(("configured", "ranks"), [("local", 2), ("exact", 2), ("exact", 3)])
def test_without_orthogonalize_it_is_local(new_run, configured, ranks):
    steady = new_run(LOCAL)
    steady.train(ranks=2)
    run = stopped_run(new_run, LOCAL, ranks=2)
    edited(run, drop_mode)
    log = run.edit({"optimizer.muon.orthogonalize": configured}).train(ranks=ranks)
    assert 'warning: the saved group "muon" has no "orthogonalize"' in log
    assert 'legacy default "local"' in log and "legacy default 2" in log
    assert "has no manifest.xxh" in log
    assert ('stays "local", as saved, and not the config\'s "exact"' in log) == (
        configured == "exact"
    )
    assert_same_run(run, steady)
    group = run.checkpoint().group("muon")
    assert (group["orthogonalize"], group["blocks"]) == ("local", 2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.muon.orthogonalize", "local"),
        ("optimizer.muon.orthogonalize", "per_head"),
        ("optimizer.muon.nesterov", False),
        ("optimizer.muon.adjust_lr", "match_rms_adamw"),
        ("optimizer.muon.ns_steps", 3),
        ("optimizer.muon.ns_method", "standard"),
        ("optimizer.muon.ns_coefficients", "polar_express"),
        ("train.sum_group", 3),
    ],
)
def test_algorithm_keys_stay_unless_overridden(new_run, key, value):
    name = key.removeprefix("optimizer.")
    changes = {key: value, "optimizer.muon.blocks": 2}
    steady, kept, overridden = new_run(), stopped_run(new_run), stopped_run(new_run)
    steady.train()
    assert f"warning: {name} stays" in kept.edit(changes).train()
    assert_same_run(kept, steady)
    log = overridden.edit(changes | {"resume.override": [name]}).train()
    assert f"{name} changes from" in log and "warning" not in log
    assert overridden.checkpoint().differing(steady.checkpoint())
    assert overridden.names()[1] == "000002-step-4"  # the override is committed first


def test_blocks_stay_unless_overridden(new_run):
    run = stopped_run(new_run, LOCAL | {"optimizer.muon.blocks": 3})
    after, log = restored(run.edit({"optimizer.muon.blocks": 2}))
    assert after.group("muon")["blocks"] == 3 and "muon.blocks stays 3" in log
    after, _ = restored(run.edit({"resume.override": ["blocks"]}))
    assert after.group("muon")["blocks"] == 2
    after, _ = restored(run.edit({"optimizer.muon": {}, "resume.override": ["muon"]}))
    assert (after.group("muon")["orthogonalize"], after.group("muon")["blocks"]) == ("exact", 1)


def drop_one_state(checkpoint):
    del checkpoint.manifest["tensors"]["model.norm.weight.exp_avg"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c.group("muon").pop("ns_steps"), ['"muon"', '"ns_steps"']),
        (lambda c: c.group("adamw").pop("betas"), ['"adamw"', '"betas"']),
        (lambda c: c.group("no_decay").update(amsgrad=True), ['"no_decay"', '"amsgrad"']),
        (lambda c: c.group("muon").update(ns_steps="five"), ['"muon"', "ns_steps"]),
        (lambda c: c.manifest.update(format=2), ["format is 2", "newer"]),
        (lambda c: c.manifest["data"].update(order_version=99), ["order_version"]),
        (drop_one_state, ["model.norm.weight.exp_avg"]),
    ],
)
def test_what_cannot_be_understood_is_refused_and_is_not_damage(new_run, change, words):
    run = stopped_run(new_run, {"checkpoint.every_steps": 2})
    edited(run, change)
    assert_refused(run, 65, *words)


def test_the_oldest_layout(new_run):
    def make_oldest(checkpoint):
        manifest = checkpoint.manifest
        drop_mode(checkpoint)
        manifest["groups"] = [checkpoint.group("muon")]
        manifest["tensors"] = {n: t for n, t in manifest["tensors"].items() if "exp_avg" not in n}

    run = stopped_run(new_run, LOCAL, ranks=2)
    before = edited(run, make_oldest)
    after, log = restored(run.edit({"optimizer.muon.orthogonalize": "exact"}), ranks=3)
    assert "afresh from the config for 6 tensors" in log and "not bit-exact" in log
    assert after.differing(before) == [name for name in after.tensors if "exp_avg" in name]
    assert not any(np.any(after.tensors[name]) for name in after.differing(before))
    assert [group["updates"] for group in after.manifest["groups"]] == [4, 0, 0]

    # With its bias correction started afresh, AdamW's first update has the size of the rate.
    run.train("--until", 5)
    moved = run.checkpoint().tensors["model.norm.weight"] - after.tensors["model.norm.weight"]
    np.testing.assert_allclose(abs(moved), run.metrics()[-1]["lr"] / 4, rtol=1e-2)
    assert run.checkpoint().group("muon")["orthogonalize"] == "local"


def test_membership_stays_unless_overridden(new_run):
    groups = [{"name": "down", "match": ["*.down_proj.*"], "optimizer": "adamw", "lr": 0.001}]
    steady, run = new_run(), stopped_run(new_run)
    steady.train()
    assert "the groups stay as saved" in run.edit({"optimizer.groups": groups}).train()
    assert_same_run(run, steady)

    run = stopped_run(new_run).edit({"optimizer.groups": groups, "resume.override": ["groups"]})
    after, log = restored(run)
    assert '"down" gets 2 tensors from another optimizer' in log
    assert (after.group("down")["updates"], after.group("down")["lr"]) == (0, 0.001)
    assert not np.any(after.tensors["model.layers.0.mlp.down_proj.weight.exp_avg"])
    assert np.any(after.tensors["model.layers.0.mlp.up_proj.weight.momentum"])

    groups[0]["match"].append("*.embed_tokens.*")
    assert_refused(run.edit({"optimizer.groups": groups}), 78, '"down" would mix AdamW state')


def test_a_new_group_keeps_the_algorithm_of_its_parameters(new_run):
    run = stopped_run(new_run, LOCAL, ranks=2)
    groups = [{"name": "mlp", "match": ["*.mlp.*"], "optimizer": "muon", "lr": 0.01}]
    run.edit({"optimizer.muon": {}, "optimizer.groups": groups, "resume.override": ["groups"]})
    after, log = restored(run)
    assert 'mlp.orthogonalize stays "local"' in log
    assert [after.group("mlp")[key] for key in ("orthogonalize", "blocks", "lr")] == [
        "local",
        2,
        0.01,
    ]


def test_a_checkpoint_from_another_writer(new_run):
    run = stopped_run(new_run)
    optional = ("model", "settings", "config", "loss_scale", "tokens", "time", "build", "device")
    edited(run, lambda c: [c.manifest.pop(key) for key in (*optional, "arithmetic")])
    log = run.edit({"optimizer.muon.lr": 0.01}).train("--check")
    assert 'add "muon.lr" to resume.override' in log and "whether the bits stay the same" in log
    after, _ = restored(run.edit({"resume.override": ["muon.lr"]}))
    assert after.group("muon")["lr"] == 0.01


def test_an_edit_of_a_tuning_key_wins(new_run):
    run = stopped_run(new_run, {"schedule.kind": "constant"})
    log = run.edit({"optimizer.muon.lr": 0.01, "optimizer.adamw.lr": 0.001}).train("--until", 6)
    assert "muon.lr changes from 0.02 to 0.01" in log and "was 0.02 and is 0.01" in log
    assert [line["lr"] for line in run.metrics()[3:]] == [0.02, 0.01, 0.01]
    no_decay = run.checkpoint().group("no_decay")
    assert (no_decay["lr"], no_decay["weight_decay"]) == (0.001, 0)


def test_a_finished_run_takes_no_edits_but_more_steps(new_run):
    run = new_run()
    run.train()
    before = run.names(), run.metrics()
    assert "finished at step 16" in run.train(ranks=2)
    assert (run.names(), run.metrics()) == before
    assert_refused(run.edit({"optimizer.muon.lr": 0.01}), 78, "finished", "muon.lr")
    assert_refused(run.edit({"train.steps": 10}), 78, "beyond train.steps")
    run.edit({"train.steps": 20}).train()
    assert [line["step"] for line in run.metrics()] == list(range(1, 21))


@pytest.mark.parametrize(
    ("key", "value", "same_bits"),
    [
        ("train.threads", 2, True),
        ("train.zero_stage", 3, True),
        ("train.dtype", "bf16", False),
        ("train.batch_size", 7, False),
        ("train.micro_batch_size", 3, False),
    ],
)
def test_the_config_wins_on_how_to_compute(new_run, key, value, same_bits):
    steady, run = new_run(), stopped_run(new_run)
    steady.train()
    log = run.edit({key: value}).train()
    assert f"{key} changes from" in log
    assert ("the same bits" in log, "the bits will differ" in log) == (same_bits, not same_bits)
    assert (run.checkpoint().differing(steady.checkpoint()) == []) == same_bits
    batch = run.config["train"]["batch_size"]
    assert run.checkpoint().manifest["data"]["samples"] == 4 * 11 + 12 * batch


@pytest.mark.parametrize(
    ("key", "value"),
    [("data.train", ["other.txt"]), ("data.seq_len", 20), ("data.shuffle", False), ("seed", 2)],
)
def test_other_data_needs_an_override_which_acts_once(new_run, key, value):
    run = stopped_run(new_run)
    (run.folder / "other.txt").write_text(make_text(20000, seed=3))
    assert_refused(run.edit({key: value}), 78, key, "resume.override")
    run.edit({"resume.override": ["data"]})
    for until in (6, 8):
        run.train("--until", until)
        assert run.checkpoint().manifest["data"]["samples"] == (until - 4) * 11
    (run.folder / run.config["data"]["train"][0]).write_text(make_text(20000, seed=4))
    assert_refused(run, 78, "other tokens", 'add "data.train"')
    assert_refused(run.edit({"resume.override": ["train"]}), 78, "other tokens")
    run.edit({"resume.override": ["data.train"]}).train("--until", 9)
    assert run.checkpoint().manifest["data"]["samples"] == 11


def test_data_is_known_by_its_tokens(new_run):
    steady, run = new_run(), stopped_run(new_run)
    steady.train()
    text = (run.folder / "train.txt").read_text()
    (run.folder / "part-1.txt").write_text(text[:777])
    (run.folder / "part-2.txt").write_text(text[777:])
    run.edit({"data.train": ["part-*.txt"]}).train("--until", 8)
    edited(run, lambda c: c.manifest["data"].update(fingerprint=None))
    assert "adopts the config's" in run.train()
    assert_same_run(run, steady)


@pytest.mark.parametrize(
    ("key", "value"),
    [("intermediate_size", 38), ("num_hidden_layers", 1), ("rope_theta", 500.0)],
)
def test_another_model_is_refused(new_run, key, value):
    assert_refused(stopped_run(new_run).edit({f"model.{key}": value}), 78, f"model.{key}")


def test_a_damaged_checkpoint_is_set_aside(new_run):
    steady, run = new_run(), stopped_run(new_run, {"checkpoint.every_steps": 2})
    steady.train()
    (run.checkpoint().path / "rank-00000.safetensors").unlink()
    assert "000002-step-4 is damaged" in run.train()
    assert "000002-step-4.damaged" in run.names()
    assert_same_run(run, steady)

    branch = new_run({"resume.from": str(run.dir / "checkpoints/000002-step-4.damaged")})
    assert_refused(branch, 65, "resume.from", "rank-00000.safetensors")
    (steady.checkpoint().path / "manifest.json").write_text("{")
    assert_refused(steady, 65, "only damaged checkpoints")


def test_a_branch_needs_its_parent_only_at_first(new_run):
    parent = stopped_run(new_run, {"schedule.kind": "constant"})
    (parent.folder / "other.txt").write_text(make_text(20000, seed=3))
    keys = {
        "resume": {"from": "run0/checkpoints/latest", "override": ["data"]},
        "data.train": ["other.txt"],
        "train.steps": 10,
        "schedule": {"kind": "wsd", "decay_steps": 6, "final_fraction": 0},
    }
    steady, run = new_run(keys), new_run(keys)
    steady.train()
    run.dir.mkdir()
    shutil.copy(parent.dir / "metrics.jsonl", run.dir)  # left by some earlier run
    daemon = run.start("--paused")
    daemon.wait_until("paused")
    daemon.kill()
    shutil.rmtree(parent.dir)
    run.train(ranks=2)
    assert_same_run(run, steady)
    assert [line["step"] for line in run.metrics()] == list(range(5, 11))
    assert [line["lr"] for line in run.metrics()] == pytest.approx(0.02 * np.arange(6, 0, -1) / 6)


def test_the_dry_runs_tell_what_the_restore_does(new_run):
    run = stopped_run(new_run, LOCAL, ranks=2)
    edited(run, drop_mode)
    run.edit({"optimizer.muon": {"lr": 0.01}, "optimizer.momentum_dtype": "bf16"})
    before = sorted((path, path.stat().st_mtime_ns) for path in run.dir.rglob("*"))
    inspected = muonctl("inspect", run.dir, "--config", run.config_path).stdout
    checked = run.train("--check", ranks=2)
    assert sorted((path, path.stat().st_mtime_ns) for path in run.dir.rglob("*")) == before

    daemon = run.start("--paused", ranks=2)
    notes = [note["text"] for note in daemon.wait_until("paused")["restore"]["notes"]]
    for word in ("legacy default", "stays", "muon.lr changes", "learning rate", "with rounding"):
        assert any(word in note for note in notes)
    for note in notes:
        assert note in inspected and note in checked and note in daemon.log

    refusal = muonctl("inspect", run.dir, "--config", run.config_path, "--set", "seed=9", expect=1)
    assert "would be refused" in refusal.stdout and "seed is 1" in refusal.stderr


def test_format_1_loads_for_ever(new_run):
    """The fixture never changes. If this fails, a new key lacks its legacy default."""
    run = new_run()
    shutil.copytree(ROOT / "tests/fixtures/format-1", run.folder, dirs_exist_ok=True)
    shutil.copytree(run.folder / "checkpoint", run.dir / "checkpoints/000001-step-6")
    run.config = json.loads((run.folder / "config.json").read_text())
    before = run.checkpoint("000001-step-6")
    after, log = restored(run.edit({}), ranks=3)
    assert after.differing(before) == []
    for key in ("step", "updates", "tokens", "loss_scale"):
        assert after.manifest[key] == before.manifest[key]
    assert before.manifest["data"].items() <= after.manifest["data"].items()
    for group in before.manifest["groups"]:
        assert group.items() <= after.group(group["name"]).items()
    assert after.group("muon")["ns_method"] == "standard" and "manifest.xxh" not in log

    run.train()
    expected = json.loads((run.folder / "losses.json").read_text())
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, rel=1e-3)
