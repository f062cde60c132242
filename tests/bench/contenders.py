"""Trainers that stay alive and take steps when asked to, so that each starts and compiles once.

Between its turns a contender sleeps. Each times its own steps, so asking for them costs it nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runs import CORES, ONE_MACHINE, TESTS, Result, Workload

sys.path.append(str(TESTS.parent / "clients/python"))
import muond

TRAINERS = {
    "torch": [],
    "torch_thp": [],
    "deepspeed0": ["--deepspeed", 0],
    "deepspeed1": ["--deepspeed", 1],
}
MODES = {"eager": [], "compiled": ["--compile"], "layers": ["--compile-layers"]}
DEEPSPEED_BUFFERS = f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1"  # 66 MiB each


@dataclass(frozen=True)
class Setup:
    """One way to run the peer."""

    trainer: str
    mode: str
    processes: int
    micro_batch_size: int

    def __str__(self) -> str:
        return f"{self.trainer}-{self.mode}-{self.processes}x{self.micro_batch_size}"


class Contender(ABC):
    def __init__(self, name: str, workload: Workload) -> None:
        self.name, self.workload = name, workload
        self.resources = contextlib.ExitStack()
        self.folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="mu-")))
        self.log = self.resources.enter_context((self.folder / "log").open("w"))
        self.processes: list[subprocess.Popen[str]] = []

    def launch(self, command: Sequence[object], **environment: object) -> None:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | ONE_MACHINE | {key: str(value) for key, value in environment.items()},
        )
        self.processes.append(self.resources.enter_context(process))
        self.resources.callback(process.kill)

    def failure(self) -> SystemExit:
        return SystemExit(f"{self.name} failed:\n{(self.folder / 'log').read_text()[-4000:]}")

    def peak_mib(self) -> float:
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self.processes]
        return max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def close(self) -> None:
        self.resources.close()

    @abstractmethod
    def take_steps(self, count: int) -> Result:
        """Return the medians over at least that many steps."""


class Muond(Contender):
    """One rank on all cores, which is paused between its turns."""

    def __init__(self, build: Path, workload: Workload, changes: Sequence[str] = ()) -> None:
        """Each of the `changes` is a KEY=VALUE for --set."""
        super().__init__("muond-also" if changes else "muond", workload)
        config = workload.changed("train", threads=CORES).write(self.folder)
        flags = ["--config", config, "--run-dir", self.folder / "run"]
        self.launch([build / "bin/muond", *flags, *(f"--set={change}" for change in changes)])
        self.client = self.resources.enter_context(self.connect())
        if self.client.pause()["step"] == 0:
            self.take_steps(1)  # which does not count

    def connect(self) -> muond.Client:
        while self.processes[0].poll() is None:
            with contextlib.suppress(muond.NoDaemon):
                return muond.Client.for_run(self.folder / "run")
            time.sleep(0.05)
        raise self.failure()

    def take_steps(self, count: int) -> Result:
        """A pause lets the current step finish, so it is asked for once the last has begun."""
        first = step = self.client.status()["step"]
        while step < first + count:
            self.client.resume()
            while self.client.status()["step"] < first + count - 1:
                time.sleep(0.05)
            step = self.client.pause()["step"]
        lines = (self.folder / "run/metrics.jsonl").read_text().splitlines()
        steps = [json.loads(line) for line in lines[first:]]
        if any(step["skipped"] for step in steps):
            raise SystemExit("muond skipped an update, so its steps cannot be compared")
        return Result(
            statistics.median(step["tokens_per_s"] for step in steps),
            statistics.median(step["optimizer_s"] for step in steps),
            self.peak_mib(),
        )

    def peak_mib_with_save(self) -> float:
        self.client.checkpoint()
        return self.peak_mib()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Peer(Contender):
    """Processes of tests/peer/bench.py, which divide the cores."""

    def __init__(self, python: Path, workload: Workload, setup: Setup) -> None:
        super().__init__(str(setup), workload)
        self.setup = setup
        flags = ["--turns", "--micro-batch-size", setup.micro_batch_size]
        flags += [*TRAINERS[setup.trainer], *MODES[setup.mode]]
        flags += ["--bf16"] * (workload.config["train"]["dtype"] == "bf16")
        command = [python, "-B", TESTS / "peer/bench.py", workload.write(self.folder), *flags]
        port = free_port()
        for rank in range(setup.processes):
            left_behind = Path(f"{DEEPSPEED_BUFFERS}_{port}_{rank}")
            self.resources.callback(left_behind.unlink, missing_ok=True)
            group = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1"}
            group |= {"WORLD_SIZE": setup.processes, "LOCAL_SIZE": setup.processes}
            is_alone = setup.processes == 1 and setup.trainer.startswith("torch")
            self.launch(
                command,
                OMP_NUM_THREADS=max(1, CORES // setup.processes),
                PATH=f"{python.absolute().parent}:{os.environ['PATH']}",  # for DeepSpeed's ninja
                DS_ACCELERATOR="cpu",
                THP_MEM_ALLOC_ENABLE=int(setup.trainer == "torch_thp"),
                **({} if is_alone else group | {"MASTER_PORT": port}),
            )

    def take_steps(self, count: int) -> Result:
        """Rank 0's, which waits for the others in every step."""
        try:
            for process in self.processes:
                print(count, file=process.stdin, flush=True)
            figures, *_ = [self.answer(process) for process in self.processes]
        except (BrokenPipeError, StopIteration):
            raise self.failure() from None
        return Result(figures["tokens_per_s"], figures["optimizer_s"], self.peak_mib())

    @staticmethod
    def answer(process: subprocess.Popen[str]) -> dict[str, float]:
        """DeepSpeed also logs to standard output."""
        lines = (line for line in process.stdout or () if line.startswith('{"tokens_per_s"'))
        return dict(json.loads(next(lines)))
