"""Three hosts under systemd, each started by itself."""

import json
import time

import pytest
from harness import ENDLESS, assert_undisturbed, wait_for
from machines import KEY

ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
CLUSTER = ENDLESS | {
    "cluster.nodes": ADDRESSES,
    "cluster.key_file": "cluster.key",
    "checkpoint.every_steps": 10,
    "optimizer.muon.orthogonalize": "local",
}
STEADY = ENDLESS | {"optimizer.muon.orthogonalize": "local", "optimizer.muon.blocks": 3}


@pytest.fixture
def hosts(network):
    return network.boot(3)


def start(hosts, run):
    for host in hosts:
        host.configure(run)
        host.systemctl("start")


def trains_on(watcher, *hosts):
    """Wait until just these hosts have taken a step together."""
    names = [host.name for host in hosts]
    step = watcher.wait_until(hosts=names)["step"]
    return watcher.wait_until(step=step + 1, hosts=names)


def recovers(event, watcher, *hosts):
    """The time is measured and shown with pytest -s; a busy machine can make it any length."""
    began = time.monotonic()
    trains_on(watcher, *hosts)
    print(f"training goes on {time.monotonic() - began:.1f} s after {event}")


def problem_with(watcher, other):
    return watcher.ctl("status")["nodes"][ADDRESSES.index(other.address)].get("problem", "")


def test_losses_and_returns_end_on_the_same_bits(new_run, hosts):
    a, b, c = hosts
    run = new_run(CLUSTER)
    a.override("Restart=no")
    start([c], run)
    assert "1 more of the 2 nodes" in c.wait_until("waiting")["reason"]
    start([a], run)
    trains_on(c, a, c)
    start([b], run)
    seen = trains_on(c, a, b, c)
    assert [(node["state"], node["leader"]) for node in seen["nodes"]] == [
        ("working", True),
        ("working", False),
        ("working", False),
    ]
    listening = c.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "sport", "7746")
    assert [line.split()[3] for line in listening.splitlines()] == [f"{c.address}:7746"]

    b.systemctl("stop")
    assert run.checkpoint().manifest["step"] >= seen["step"]
    recovers("a stop", c, a, c)
    assert problem_with(c, b) == "it has stopped"
    assert f"warning: node {b.address}" not in a.journal()
    b.systemctl("start")
    trains_on(c, a, b, c)

    a.run("kill", "-KILL", a.show("MainPID"))
    recovers("the leader's death", c, b, c)
    a.systemctl("start")
    trains_on(c, a, b, c)

    c.set_link(False)
    recovers("a cut link", b, a, b)
    assert "does not answer" in problem_with(a, c)
    c.wait_until("waiting")
    c.set_link(True)
    trains_on(c, a, b, c)

    a.set_frozen(True)  # while it holds the run's lock
    recovers("the leader froze", c, b, c)
    a.set_frozen(False)
    trains_on(c, a, b, c)

    stopped = c.ctl("stop")
    assert (stopped["state"], stopped["step"]) == ("stopped", run.checkpoint().manifest["step"])
    wait_for(lambda: {host.show("ActiveState") for host in hosts} == {"inactive"}, "all to end")
    assert_undisturbed(run, new_run(STEADY))


def test_each_node_has_its_own_cap_on_the_instruction_set(new_run, network):
    a, b = network.boot(2)
    a.write("/etc/default/muond", "MUOND_CPU=avx2\n")
    b.write("/etc/default/muond", "MUOND_CPU=avx512\n")
    run = new_run(CLUSTER)
    start([a, b], run)
    assert trains_on(a, a, b)["device"] == "cpu avx2"
    rank = b.run("pgrep", "--full", "^[^ ]*muond --supervised")
    assert "MUOND_CPU=avx512" in b.run("cat", f"/proc/{rank}/environ").split("\0")
    a.ctl("stop")
    assert_undisturbed(run, new_run(STEADY))


def test_a_pause_and_the_end_outlast_the_leader(new_run, hosts):
    a, b, c = hosts
    run = new_run(CLUSTER)
    start(hosts, run)
    trains_on(c, a, b, c)
    step = c.ctl("pause")["step"]
    assert c.ctl("status")["state"] == "paused"
    a.systemctl("stop")
    assert c.wait_until("paused", hosts=[b.name, c.name])["step"] == step
    assert "seed" in c.ctl("set", "seed=5", expect=1)
    c.ctl("set", f"train.steps={step + 5}")
    c.ctl("resume")
    assert c.ctl("wait", "finished")["step"] == step + 5
    b.systemctl("stop")
    assert c.ctl("status")["state"] == "finished"
    assert "1 more of the 2 nodes" in c.ctl("resume", "--from", "latest", expect=1)
    assert c.ctl("status")["state"] == "finished" and not (run.dir / "paused").exists()


@pytest.mark.parametrize(("stage", "ranks"), [(1, (2, 2)), (1, (3, 1)), (3, (2, 2))])
def test_several_ranks_on_each_node(new_run, network, stage, ranks):
    keys = ENDLESS | {"train.zero_stage": stage, "train.sum_group": 2, "train.dtype": "bf16"}
    run = new_run(keys | {"cluster.nodes": ADDRESSES[:2], "cluster.key_file": "cluster.key"})
    a, b = network.boot(2)
    for host, count in zip((a, b), ranks, strict=True):
        start([host], run.edit({"cluster.ranks_per_node": count}))
    a.wait_until(step=4)
    a.ctl("stop")
    assert run.checkpoint().manifest["world_size"] == 4
    assert_undisturbed(run, new_run(keys))


def test_two_halves_never_both_write(new_run, hosts):
    a, b, c = hosts
    run = new_run(CLUSTER | {"cluster.min_nodes": 1, "cluster.timeout_seconds": 2})
    start(hosts, run)
    trains_on(c, a, b, c)
    a.set_link(False)
    trains_on(c, b, c)
    wait_for(lambda: "another muond" in a.ctl("status").get("reason", ""), "a refusal")
    trains_on(c, b, c)
    a.set_link(True)
    trains_on(c, a, b, c)
    a.ctl("stop")
    assert_undisturbed(run, new_run(STEADY))


def test_a_wrong_key_version_or_config_starts_nothing(new_run, hosts):
    a, b, c = hosts
    run = new_run(CLUSTER | {"cluster.min_nodes": 3})
    start([b, c], run)

    def is_refused(words):
        a.systemctl("restart")
        for watcher, other in [(b, a), (a, b)]:
            wait_for(lambda: words in problem_with(watcher, other), words)  # noqa: B023
        assert words in b.wait_until("waiting")["reason"]
        assert not run.dir.exists()
        assert "launching" not in a.journal() + b.journal()

    a.configure(run, key=KEY.upper())
    is_refused("its key is not ours")
    a.configure(run.edit({"train.batch_size": 12}))
    is_refused("its config differs in train.batch_size")

    a.configure(run.edit({"train.batch_size": 11}))
    a.systemctl("stop")
    identity = a.run("muond", "--version").split()[1].partition("+")[2]
    a.run("sed", "--in-place=.real", f"s/{identity}/{int(identity, 16) ^ 1:08x}/", "/usr/bin/muond")
    is_refused("its version is")
    a.systemctl("stop")
    a.run("mv", "/usr/bin/muond.real", "/usr/bin/muond")
    a.systemctl("start")
    trains_on(c, a, b, c)


def test_only_the_side_that_dials_is_accepted(new_run, network):
    _, b = network.boot(2)
    start([b], new_run(CLUSTER))

    def answer_to(name):
        """The line that follows b's greeting."""
        talk = f'exec 3<>/dev/tcp/{b.address}/7746; echo "$0" >&3; head -n 2 <&3 | tail -n +2'
        return b.run("bash", "-c", talk, json.dumps({"node": name, "nonce": "0"}))

    assert [answer_to(name) for name in ADDRESSES[:2]] == ["", ""]
    assert "hello" in answer_to(ADDRESSES[2])


def test_an_orted_that_dies_at_once_is_reported(new_run, network):
    a, b = network.boot(2)
    b.override("BindReadOnlyPaths=/usr/bin/false:/usr/bin/orted")
    start([a, b], new_run(CLUSTER))
    report = f"node {b.address} cannot start its ranks: orted exited with status 1; the next launch"
    wait_for(lambda: report in a.journal(), "the report")
