"""Runs muond or the PyTorch peer on a workload, and measures both in the same way."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools/gpu_check"))
from workload import TESTS, Workload

CORES = len(os.sched_getaffinity(0))
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]
ONE_MACHINE = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    optimizer_s: float
    peak_mib: float  # of the largest process


@dataclass(frozen=True)
class MuondResult(Result):
    compute_s: float
    first_step_began_s: float  # since the launch
    first_step_ended_s: float
    checkpoint_bytes: int


@dataclass(frozen=True, order=True)
class Ratio:
    """Over rounds, each of which compares two runs that were close in time."""

    median: float
    least: float
    most: float

    @staticmethod
    def of(figure: str, above: Sequence[Result], below: Sequence[Result], by: float = 1) -> Ratio:
        pairs = zip(above, below, strict=True)
        ratios = [by * getattr(a, figure) / getattr(b, figure) for a, b in pairs]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.least:.2f} to {self.most:.2f})"


@dataclass(frozen=True)
class PeerSetup:
    processes: int
    micro_batch_size: int
    compiled: bool = False

    def __str__(self) -> str:
        mode = "compiled" if self.compiled else "eager"
        processes = f"{self.processes} process{'es' * (self.processes > 1)}"
        return f"PyTorch {mode}, {processes}, micro-batch {self.micro_batch_size}"


def write_any_text(folder: Path) -> Path:
    """Any text will do, and the sources are at hand."""
    path = folder / "text.txt"
    sources = sorted((TESTS.parent / "lib").rglob("*.c"))
    path.write_bytes(b"".join(source.read_bytes() for source in sources))
    return path


def execute(command: Sequence[object], **environment: str) -> tuple[str, float]:
    """Return the command's output and its peak memory in MiB. A failure ends the benchmark."""
    words = [str(word) for word in command]
    variables = os.environ | ONE_MACHINE | environment
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=output, stderr=log, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(words)} failed:\n{log.read()[-4000:]}")
        return output.read(), usage.ru_maxrss / 1024


def run_muond(
    build: Path, workload: Workload, ranks: int = 1, under: Sequence[object] = ()
) -> MuondResult:
    """Train on all cores, shared among `ranks`, optionally `under` another program."""
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as name:
        folder = Path(name)
        config = workload.changed("train", threads=max(1, CORES // ranks)).write(folder)
        launcher = [*MPIRUN, ranks] if ranks > 1 else []
        flags = ["--config", config, "--run-dir", folder / "run", "--until", workload.steps]
        launched = time.time()
        _, peak_mib = execute([*under, *launcher, build / "bin/muond", *flags])
        lines = (folder / "run/metrics.jsonl").read_text().splitlines()
        saved = sum(file.stat().st_size for file in (folder / "run/checkpoints/latest").iterdir())
    steps = [json.loads(line) for line in lines]
    if any(step["skipped"] for step in steps):
        raise SystemExit("muond skipped an update, so its steps cannot be compared")

    def typical(key: str) -> float:
        return statistics.median(step[key] for step in steps[1:] or steps)

    first_ended = steps[0]["time"] - launched
    return MuondResult(
        tokens_per_s=typical("tokens_per_s"),
        optimizer_s=typical("optimizer_s"),
        peak_mib=peak_mib,
        compute_s=typical("compute_s"),
        first_step_began_s=first_ended - workload.tokens / steps[0]["tokens_per_s"],
        first_step_ended_s=first_ended,
        checkpoint_bytes=saved,
    )


def run_peer(
    python: Path, workload: Workload, setup: PeerSetup, script: str = "bench.py"
) -> Result:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*torchrun, "--nproc-per-node", setup.processes] if setup.processes > 1 else []
    flags = ["--steps", workload.steps, "--micro-batch-size", setup.micro_batch_size]
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as folder:
        output, _ = execute(
            [python, *launcher, TESTS / "peer" / script, workload.write(Path(folder)), *flags]
            + ["--compile"] * setup.compiled,
            OMP_NUM_THREADS=str(max(1, CORES // setup.processes)),
        )
    figures = json.loads(output.splitlines()[-1])
    return Result(figures["tokens_per_s"], figures["optimizer_s"], figures["peak_rss_mib"])


def fma_peak(build: Path) -> float:
    """FLOP/s of all cores at once."""
    program = build / "tests/bin/fma_peak"
    meters = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(CORES)]
    return 1e9 * sum(float(meter.communicate()[0]) for meter in meters)
