"""Runs muond on each instruction set: x86's through MUOND_CPU, and arm64's under QEMU.

Where the processor lacks one of AVX-512's sets, tests/avx512_sim emulates it.
"""

import fcntl
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN, ENVIRONMENT, ROOT, TIMEOUT

ARM64 = BIN.parent / "arm64"
AVX512_SIM = BIN.parent / "avx512_sim/muond"

# The kernel's name for a feature that stands for each set. muond is not asked, as it is under test.
FEATURES = {"generic": "sse2", "avx2": "avx2", "avx512": "avx512vl", "avx512_bf16": "avx512_bf16"}


def is_native(instruction_set):
    return FEATURES[instruction_set] in Path("/proc/cpuinfo").read_text().split()


def needs(name):
    return pytest.mark.skipif(not is_native(name), reason=f"this processor lacks {name}")


@functools.cache
def arm64_command():
    """Brings the build for arm64 up to date first."""
    if not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-aarch64 is not installed; run scripts/install-deps test")
    with open(__file__) as lock:  # tests run side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([ROOT / "scripts/build-arm64", ARM64], check=True)
    return ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM64 / "root", ARM64 / "bin/muond"]


def command_for(instruction_set, *, emulated=False):
    if instruction_set == "neon":
        program = arm64_command()
    else:
        program = [AVX512_SIM if emulated or not is_native(instruction_set) else BIN / "muond"]
    return ["env", f"MUOND_CPU={instruction_set}", *map(os.fspath, program)]


def train_on(instruction_set, run, *flags, emulated=False, **options):
    """Return the log, which must show that the set was in use."""
    run.command = command_for(instruction_set, emulated=emulated)
    log = run.train(*flags, **options)
    assert re.search(rf"ranks: .*\(cpu {instruction_set}\)", log), log
    return log


def train_side_by_side(run, *instruction_sets, expect=0):
    """One rank on each set. Returns the log."""
    flags = ["--config", run.config_path, "--run-dir", run.dir]
    ranks = [
        word for name in instruction_sets for word in (":", "-np", "1", *command_for(name), *flags)
    ]
    done = subprocess.run(
        ["mpirun", "--oversubscribe", "--bind-to", "none", *ranks[1:]],
        # QEMU lacks the call by which ranks would read each other's memory.
        env=os.environ | ENVIRONMENT | {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == expect, done.stderr
    return done.stderr
