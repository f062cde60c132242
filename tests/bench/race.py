"""muond against the best of the peer's set-ups.

The contenders take turns in rounds, and a set-up is compared with muond's turn in the same round.
A set-up leaves when it has run all its rounds or is clearly behind, and makes room for the next.
Whatever it reached still counts: muond's ratio is the lowest against any set-up.
"""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from contenders import MODES, TRAINERS, Contender, Muond, Peer, Setup
from runs import Ratio, Result, Workload

# A set-up is clearly behind if it trails the best by this factor in every one of so many rounds.
BEHIND = {1: math.inf, 2: 1.2, 3: 1.1}


def all_setups(workload: Workload) -> list[Setup]:
    """Those most likely to win come first, so that the others can be dropped early."""
    sizes = [1 << doublings for doublings in range(workload.batch_size.bit_length())]
    return [
        Setup(trainer, mode, processes, size)
        for trainer, mode, processes, size in itertools.product(
            TRAINERS, reversed(MODES), (2, 1), sizes
        )
        if processes * size <= workload.batch_size
    ]


def is_usual(setup: Setup, workload: Workload) -> bool:
    """PyTorch from the workload's own micro-batch upwards, and DeepSpeed at that size."""
    if setup.trainer.startswith("torch"):
        return setup.micro_batch_size >= workload.micro_batch_size
    return setup.micro_batch_size == workload.micro_batch_size and setup.mode != "compiled"


def choose_setups(workload: Workload, patterns: Sequence[str] | None) -> list[Setup]:
    setups = all_setups(workload)
    if not patterns:
        return [setup for setup in setups if is_usual(setup, workload)]
    chosen: list[Setup] = []
    for pattern in patterns:
        if not (matches := [setup for setup in setups if fnmatch.fnmatch(str(setup), pattern)]):
            raise SystemExit(f"no set-up matches {pattern}; there are {' '.join(map(str, setups))}")
        chosen += matches
    return list(dict.fromkeys(chosen))


@dataclass
class Score:
    """A set-up's turns, and muond's in the same rounds."""

    theirs: list[Result] = field(default_factory=list)
    ours: list[Result] = field(default_factory=list)

    @property
    def speed(self) -> Ratio:
        return Ratio.of("tokens_per_s", self.ours, self.theirs)

    @property
    def optimizer(self) -> Ratio:
        return Ratio.of("optimizer_s", self.theirs, self.ours)

    def is_behind(self, scores: Sequence[Score]) -> bool:
        """In the whole step and in the optimizer, and behind a set-up with no fewer rounds."""
        rounds = len(self.theirs)
        margin = BEHIND[min(rounds, max(BEHIND))]
        rivals = [score for score in scores if len(score.theirs) >= rounds]
        return (
            self.speed.least > margin * min(rival.speed for rival in rivals).median
            and self.optimizer.least > min(rival.optimizer for rival in rivals).median
        )


@dataclass
class Entry:
    """One set-up of muond, and how it has done against each of the peer's."""

    muond: Muond
    turns: list[Result] = field(default_factory=list)
    scores: dict[Setup, Score] = field(default_factory=dict)

    def record(self, turns: dict[Contender, Result], peers: Sequence[Peer]) -> None:
        self.turns.append(turns[self.muond])
        for peer in peers:
            score = self.scores.setdefault(peer.setup, Score())
            score.theirs.append(turns[peer])
            score.ours.append(turns[self.muond])


@dataclass
class Race:
    entries: list[Entry]  # the first decides who is behind
    launch: Callable[[Setup], Peer]
    rounds: int
    steps: int  # in a turn
    at_once: int  # set-ups of the peer that are alive

    def play_round(self, number: int, peers: list[Peer]) -> None:
        """muond's turn is in the middle, and every other round runs backwards, against drift."""
        ours = [entry.muond for entry in self.entries]
        order: list[Contender] = [*peers[1::2], *ours, *peers[::2]]
        if number % 2 == 0:
            order.reverse()
        turns = {contender: contender.take_steps(self.steps) for contender in order}
        for entry in self.entries:
            entry.record(turns, peers)
        speeds = ", ".join(f"{one.name} {turn.tokens_per_s:.1f}" for one, turn in turns.items())
        print(f"  round {number}: {speeds}", flush=True)

    def is_done(self, setup: Setup) -> bool:
        scores = self.entries[0].scores
        score = scores[setup]
        return len(score.theirs) == self.rounds or score.is_behind(list(scores.values()))

    def run(self, setups: Sequence[Setup]) -> None:
        """Nobody's first step counts, and nobody starts or compiles during another's turn."""
        waiting, peers = iter(setups), list[Peer]()
        with contextlib.ExitStack() as alive:
            for number in itertools.count(1):
                new = [
                    alive.enter_context(contextlib.closing(self.launch(setup)))
                    for setup in itertools.islice(waiting, self.at_once - len(peers))
                ]
                for peer in new:
                    peer.take_steps(1)
                if not (peers := peers + new):
                    return
                self.play_round(number, peers)
                for peer in [peer for peer in peers if self.is_done(peer.setup)]:
                    peers.remove(peer)
                    peer.close()
