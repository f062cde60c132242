"""The identities of the program and of the CUDA module. Only they are built, which is quick."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN, ROOT

SOURCES = "clients cmake daemon docs examples lib packaging proto systemd".split()


def run(*command, **options) -> str:
    return subprocess.check_output(command, text=True, **options)


def read_identity(build: Path, target: str) -> str:
    return re.findall(r'"([0-9a-f]{8})"', (build / f"identity/{target}.c").read_text())[0]


def identities(build: Path, *options: str) -> tuple[str, str]:
    """Of the program and the module, after configuring with these options."""
    if options:
        run("cmake", "-B", build, *options)
    run("cmake", "--build", build, "--target", "mu_process_identity", "mu_cuda_identity")
    return read_identity(build, "mu_process"), read_identity(build, "mu_cuda")


def copy_sources(to: Path) -> Path:
    for name in SOURCES:
        shutil.copytree(ROOT / name, to / name)
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, to)
    return to


@pytest.fixture(scope="module")
def toolkit() -> list[str]:
    """Where the build under test found CUDA and NCCL."""
    cache = (BIN.parent / "CMakeCache.txt").read_text()
    places = re.findall(r"^(?:CUDAToolkit_NVCC_EXECUTABLE|NCCL_\w+):\w+=.*$", cache, re.MULTILINE)
    return ["-DMUOND_CUDA=ON", *(f"-D{place}" for place in places)]


def test_the_identities_follow_the_sources_and_all_that_may_change_a_gpus_bits(
    tmp_path: Path, toolkit: list[str]
) -> None:
    first = identities(tmp_path / "first", "-S", str(ROOT), "-G", "Ninja", *toolkit)

    # Another folder and generator, warnings as errors, and the compiler under another name.
    source, compiler = copy_sources(tmp_path / "a copy"), tmp_path / "compiler"
    build = source / "out/deep"
    compiler.write_text('#!/bin/sh\nexec cc "$@"\n')
    compiler.chmod(0o755)
    options = ["-G", "Unix Makefiles", "-DMUOND_WERROR=ON", f"-DCMAKE_C_COMPILER={compiler}"]
    seen = [identities(build, "-S", str(source), *options, *toolkit)]
    assert seen == [first]

    def changed(*options: str) -> tuple[bool, bool]:
        seen.append(identities(build, *options))
        return seen[-1][0] != seen[-2][0], seen[-1][1] != seen[-2][1]

    def edit(name: str) -> tuple[bool, bool]:
        with (source / name).open("a") as file:
            file.write("\n")
        return changed()

    assert edit("docs/gpu.md") == (False, False)
    assert edit("lib/optim/newton_schulz.c") == (True, False)
    assert edit("lib/device/cuda/kernel.cuh")[1]
    assert edit("lib/base/dtype.h") == (True, True)
    assert changed("-S", str(source), "-DCMAKE_CUDA_FLAGS=--use_fast_math") == (False, True)
    assert changed("-S", str(source), "-DCMAKE_C_FLAGS=-ffast-math") == (False, True)
    assert changed("-S", str(source), "-DCMAKE_EXE_LINKER_FLAGS=-ffast-math") == (False, True)
    compiler.write_text('#!/bin/sh\necho "cc (another) 99.1"\n')
    assert changed() == (False, True)


def test_stripped_files_report_the_identities_of_their_build(tmp_path: Path) -> None:
    run("strip", "-o", tmp_path / "muond", BIN / "muond")
    run("strip", "-o", tmp_path / "cuda.so", BIN.parent / "lib/muond/cuda.so")
    module = {"MUOND_CUDA_MODULE": str(tmp_path / "cuda.so")}
    version = run(tmp_path / "muond", "--version", env=os.environ | module)
    assert f"+{read_identity(BIN.parent, 'mu_process')}\n" in version
    assert f"module:    {read_identity(BIN.parent, 'mu_cuda')}\n" in version
