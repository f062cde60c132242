"""Reaches into a running job's processes."""

import contextlib
import os
import resource
import signal
from pathlib import Path

from harness import wait_for


def pid_of_rank(daemon, rank):
    mark = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    for pid in daemon.pids():
        if daemon.ranks == 1 or mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            return pid
    raise LookupError(f"rank {rank} is not running")


@contextlib.contextmanager
def failing_writes(daemon, rank):
    """On this rank alone, no file can grow as large as a checkpoint's."""
    pid = pid_of_rank(daemon, rank)
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (16384, before[1]))
    yield
    if daemon.process.poll() is None:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def freeze(daemon):
    """Stop rank 0, which serves the socket, and wait until all its threads stand still."""
    pid = pid_of_rank(daemon, 0)
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")

    def stopped():
        with contextlib.suppress(OSError):  # a writer may be just ending
            return all(") T " in (thread / "stat").read_text() for thread in threads.iterdir())

    wait_for(stopped, "the freeze")


def thaw(daemon):
    os.kill(pid_of_rank(daemon, 0), signal.SIGCONT)


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def memory(pid):
    """The bytes that it has written to, and cannot drop."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
