"""Ranks go near their simulated cards, which sit on PCI buses 0 and 1."""

import os
from collections.abc import Callable

from harness import Run
from placing import AS_CORES, CPUS, start_on, with_files


def mask(cpu: int) -> str:
    """As Linux writes it, in groups of 32 bits."""
    return ",".join([f"{1 << cpu % 32:08x}", *["00000000"] * (cpu // 32)])


def test_each_rank_takes_the_cpu_near_its_card(gpu_run: Callable[..., Run]) -> None:
    cards = {f"0000:0{bus}:00.0/local_cpus": mask(cpu) for bus, cpu in enumerate(reversed(CPUS))}
    daemon = start_on(
        CPUS, gpu_run(), *with_files("/sys/bus/pci/devices", cards), *AS_CORES, ranks=2
    )
    assert f"rank 0 on CPU {CPUS[1]} (NUMA node 0), rank 1 on CPU {CPUS[0]} (" in daemon.log
    assert [len(os.sched_getaffinity(pid)) for pid in daemon.pids()] == [1, 1]
