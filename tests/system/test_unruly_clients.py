"""No client of the socket can harm the daemon, or keep others from it."""

import contextlib
import json
import os
import socket
import stat
import time

import pytest
from harness import ENDLESS, Connection, wait_for
from ranks import descriptors, memory

MIB = 1 << 20
STATUS = b'{"jsonrpc":"2.0","id":1,"method":"status"}\n'
SHORT_STEPS = ENDLESS | {
    "train.batch_size": 1,
    "train.micro_batch_size": 1,
    "model.num_hidden_layers": 1,
    "optimizer.muon.ns_steps": 1,
    "data.seq_len": 4,
}
LONG_STEP = {"train.batch_size": 4_000_000}  # minutes, but a stop need not wait for its end


class Served:
    def __init__(self, run, *flags):
        self.run, self.daemon = run, run.start(*flags)
        self.path, self.pid = self.daemon.wait_until()["socket"], self.daemon.process.pid

    def assert_alive(self):
        """It trains on, and stops in good order."""
        self.daemon.wait_until("running", step=self.run.ctl("resume")["step"] + 2)
        self.run.ctl("stop")
        self.daemon.wait()


def flood(client, line):
    """Send without reading until the daemon takes no more, and return how much it took."""
    client.socket.settimeout(0.3)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while sent < 64 * MIB:
            sent += client.socket.send(line * 100)
    return sent


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_the_socket_is_open_to_owner_and_group_only(new_run, umask):
    daemon = new_run().start("--paused", umask=umask)
    assert stat.S_IMODE(os.stat(daemon.wait_until("paused")["socket"]).st_mode) == 0o660


def test_500_clients_at_once(new_run):
    served = Served(new_run(SHORT_STEPS))
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(served.path)) for _ in range(500)]
        for method, key in [("status", "state"), ("checkpoint", "path"), ("pause", "state")]:
            for client in clients:
                client.send(method)
            assert all(key in client.receive()["result"] for client in clients)
    served.assert_alive()


def test_beyond_1000_clients_the_quietest_are_disconnected(new_run):
    served = Served(new_run(SHORT_STEPS), "--paused")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(served.path)) for _ in range(1005)]
        assert clients[-1].call("status")["state"] == "paused"
        assert clients[0].lines.readline() == b""
        assert clients[10].call("status")["state"] == "paused"
    served.assert_alive()


def test_clients_that_stall_or_flood_are_not_read(new_run):
    served = Served(new_run(SHORT_STEPS), "--paused")
    with contextlib.ExitStack() as stack:
        halfway, deaf, flooding = (stack.enter_context(Connection(served.path)) for _ in range(3))
        halfway.socket.sendall(STATUS[:20])
        sequence = deaf.call("subscribe")["sequence"]
        served.run.ctl("resume")
        assert flood(flooding, STATUS) < 4 * MIB
        served.daemon.wait_until("running", step=1500)  # more events than the buffers hold
        halfway.socket.sendall(STATUS[20:])
        assert halfway.receive()["result"]["state"] == "running"

        while (event := deaf.receive()["params"])["sequence"] == sequence + 1:
            sequence += 1
            assert sequence < 1500, "every event was kept for it"
        assert event["sequence"] > sequence + 1
        served.assert_alive()


def test_clients_that_vanish_leave_no_descriptor(new_run):
    served = Served(new_run(SHORT_STEPS), "--paused")
    before = descriptors(served.pid)
    for method in ["status", "checkpoint", "pause", "subscribe", "nonsense"] * 20:
        with Connection(served.path) as client:
            client.send(method)
    for _ in range(20):
        with Connection(served.path) as client:
            client.call("subscribe")
    wait_for(lambda: descriptors(served.pid) <= before, "the descriptors to close")
    served.assert_alive()


def test_a_subscriber_may_shut_its_sending_side(new_run):
    served = Served(new_run(SHORT_STEPS), "--paused")
    with Connection(served.path) as client:
        client.call("subscribe")
        client.socket.shutdown(socket.SHUT_WR)
        served.run.ctl("resume")
        assert client.receive()["params"]["state"] == "running"


def test_commands_of_vanished_clients_do_not_pile_up(new_run):
    served = Served(new_run(LONG_STEP))
    changes = {"muon.lr": [0] * 5000}
    for _ in range(30):
        with Connection(served.path) as client:
            client.send("set", changes=changes)
    with Connection(served.path) as client:
        client.call("status")
        client.send("set", changes=changes)
        assert client.receive()["error"]["data"]["kind"] == "busy"
        assert client.call("stop")["state"] == "stopped"
    served.daemon.wait()


def test_bad_messages_are_refused_at_their_limits(new_run):
    served = Served(new_run(SHORT_STEPS))
    deepest = json.loads("[" * 29 + "]" * 29)
    with Connection(served.path) as client:
        for line, words in [
            (STATUS[:-5] + b"\n", "line"),
            (b"\xff\x00\n", "line 1"),
            (b"[" * 10000 + b"\n", "nested more than 32 deep"),
        ]:
            client.socket.sendall(line)
            assert words in client.receive()["error"]["message"]
        client.send("set", changes={"muon.lr": deepest})
        assert "muon.lr" in client.receive()["error"]["message"]
        client.socket.sendall(b"x" * 16385)
        assert "at most 16384 bytes" in client.receive()["error"]["message"]
    served.assert_alive()


def visit(path):
    with Connection(path) as client, Connection(path) as vanishing:
        vanishing.send("checkpoint")
        client.call("status")
        client.send("nonsense")
        client.receive()
        client.call("checkpoint")
        client.call("subscribe")
        client.receive()


def test_memory_and_descriptors_stay_flat_over_20000_steps(new_run):
    served = Served(new_run(SHORT_STEPS | {"checkpoint.every_steps": 200, "train.eval_every": 500}))

    def usage_at(step):
        with Connection(served.path) as client:
            while client.call("status")["step"] < step:
                visit(served.path)
                time.sleep(0.05)
            client.call("pause")
            client.call("checkpoint")
            usage = memory(served.pid), min(descriptors(served.pid) for _ in range(100))
            return client.call("resume")["step"], *usage

    with Connection(served.path) as deaf:
        deaf.send("subscribe")
        step, memory_before, descriptors_before = usage_at(3000)
        _, memory_after, descriptors_after = usage_at(step + 20000)
        print(f"memory {memory_before}, then {memory_after}")
        print(f"descriptors {descriptors_before}, then {descriptors_after}")
        assert memory_after - memory_before < MIB // 2  # the least leak per step makes 625 KiB
        wait_for(lambda: descriptors(served.pid) <= descriptors_before, "the descriptors to close")
    served.assert_alive()
