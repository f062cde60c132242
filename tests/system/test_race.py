"""The benchmark's rules, with contenders of known speeds, and its hold on a real muond."""

import contextlib
import sys

import pytest
from harness import BIN, ROOT

sys.path.append(str(ROOT / "tests/bench"))
from contenders import Muond, Setup
from race import Entry, Race
from runs import Result, Workload, write_any_text


class Steady:
    """Stands for muond or for a peer. Only its first turn is slow."""

    def __init__(self, setup, tokens_per_s, optimizer_s):
        self.setup, self.name = setup, str(setup)
        self.result, self.turns, self.closed = Result(tokens_per_s, optimizer_s, 1), 0, False

    def take_steps(self, count):
        self.turns += 1
        return Result(1, 1000, 1) if self.setup and self.turns == 1 else self.result

    def close(self):
        self.closed = True


def test_only_those_clearly_behind_leave_early_and_all_count():
    speeds = [(100, 2), (50, 3), (80, 3), (88, 3), (95, 3), (50, 1), (125, 3)]
    peers = [Steady(Setup("torch", "eager", 1, i), *pair) for i, pair in enumerate(speeds)]
    alive = []

    def launch(setup):
        alive[:] = [peer for peer in alive if not peer.closed] + [peers[setup.micro_batch_size]]
        assert len(alive) <= 2
        return alive[-1]

    ours = Entry(Steady(None, 200, 0.5))
    Race([ours], launch, rounds=5, steps=1, at_once=2).run([peer.setup for peer in peers])
    scores = list(ours.scores.values())
    assert [len(score.theirs) for score in scores] == [5, 2, 2, 3, 5, 5, 5]
    assert min(score.speed for score in scores).median == pytest.approx(200 / 125)
    assert min(score.optimizer for score in scores).median == pytest.approx(2)
    assert all(peer.closed for peer in peers)


def test_muond_trains_only_in_its_turns(tmp_path):
    workload = Workload.read("tiny", write_any_text(tmp_path), steps=10**6)
    workload = workload.changed("model", num_hidden_layers=1)
    with contextlib.closing(Muond(BIN.parent, workload, ["train.batch_size=4"])) as ours:
        for count in (1, 3):
            before = ours.client.status()["step"]
            result = ours.take_steps(count)
            status = ours.client.status()
            assert status["state"] == "paused" and status["step"] >= before + count
            assert result.tokens_per_s > 0 and 0 < result.peak_mib <= ours.peak_mib_with_save()
        assert ours.client.get("train.batch_size") == 4
    assert ours.processes[0].poll() is not None and not ours.folder.exists()
