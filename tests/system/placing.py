"""Starts ranks on two CPUs, and reads from Linux where their threads may run."""

import os
import subprocess
from pathlib import Path

import pytest

CPUS = sorted(os.sched_getaffinity(0))[:2]
BOTH, FIRST, SECOND = set(CPUS), set(CPUS[:1]), set(CPUS[1:])
# Whatever these two really are, hwloc takes them for two cores of one NUMA node.
AS_CORES = ["env", f"HWLOC_SYNTHETIC=core:{CPUS[-1] + 1} pu:1"]


def start_on(cpus, run, *wrapper, **options):
    """Return the daemon, paused after its start."""
    if len(CPUS) < 2:
        pytest.skip("this needs two CPUs")
    run.command = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *wrapper, run.command[-1]]
    daemon = run.start("--paused", **options)
    daemon.wait_until("paused")
    return daemon


def with_files(folder, files):
    """A wrapper under which `folder` holds these files alone."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("namespaces cannot be made here")
    script = f"set -e; mount -t tmpfs tmpfs {folder}"
    for name, text in files.items():
        path = Path(folder, name)
        script += f"; mkdir -p {path.parent}; echo {text} > {path}"
    return ["unshare", "--mount", "sh", "-c", f'{script}; exec "$@"', "sh"]


def threads_of(pid):
    """The CPUs of the training thread, of each compute thread, and of each of the others."""
    compute, helpers = [], []
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            name, cpus = (task / "comm").read_text(), os.sched_getaffinity(int(task.name))
        except (FileNotFoundError, ProcessLookupError):
            continue
        if task.name != str(pid):
            (compute if name == "muond-compute\n" else helpers).append(cpus)
    return os.sched_getaffinity(pid), compute, helpers
