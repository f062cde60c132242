"""libmuon and the Python package that carries it, installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from harness import BIN, ENDLESS, ENVIRONMENT, ROOT, TIMEOUT, assert_undisturbed
from machines import SHARED
from pretrained import needs_pytorch
from processors import FEATURES, is_native, needs

OWN_MODEL = {"model": None, "data": None}


def output(*command, expect=0, cwd=None, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | ENVIRONMENT | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def prefix():
    """Moved after the installation."""
    with tempfile.TemporaryDirectory() as name:
        output("cmake", "--install", BIN.parent, "--prefix", Path(name, "first"))
        yield Path(name, "first").rename(Path(name, "moved"))


def build(prefix, source, *flags):
    found = output(
        "pkg-config", "--cflags", "--libs", "muon", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    )
    program = prefix / source.stem
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-Wl,-rpath,{prefix}/lib:$ORIGIN"]
    output("mpicc" if flags else "cc", source, *strict, *flags, *found.split(), "-o", program)
    return program


@pytest.fixture(scope="module")
def example(prefix):
    return build(prefix, prefix / "share/doc/muond/examples/c/regression.c")


@pytest.fixture
def example_run(new_run, example):
    def make(keys=None):
        run = new_run(OWN_MODEL | (keys or {}))
        run.command = [example]
        return run

    return make


def test_it_exports_what_the_header_and_the_manual_have(prefix):
    header = (prefix / "include/muon.h").read_text()
    declared = set(re.findall(r"^(?!typedef)\w.*?(muon_\w+)\(", header, re.M))
    symbols = output("nm", "--dynamic", "--defined-only", prefix / "lib/libmuon.so")
    assert set(re.findall(r"^\w+ [^A] (\w+)", symbols, re.M)) == declared
    assert (
        set(re.findall(r"^\| `(muon_\w+)\(", (ROOT / "docs/libmuon.md").read_text(), re.M))
        == declared
    )
    assert "soname: [libmuon.so.0]" in output("readelf", "--dynamic", prefix / "lib/libmuon.so")
    assert os.listdir(prefix / "include") == ["muon.h"]
    output("c++", "-fsyntax-only", "-Werror", "-pedantic", "-x", "c++", prefix / "include/muon.h")


def test_the_example_learns(prefix, example, tmp_path):
    config = shutil.copy(prefix / "share/doc/muond/examples/c/regression.json", tmp_path)
    output(example, "--config", config, "--set", "train.threads=1")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"] / 1000


@needs("avx2")
def test_the_arithmetic_of_a_program_names_the_processor_whatever_the_cap(example_run):
    run = example_run()
    run.train("--until", 1, env={"MUOND_CPU": "avx2"})
    best = next(filter(is_native, reversed(FEATURES)))
    amx = " with AMX" * ("amx_bf16" in Path("/proc/cpuinfo").read_text().split())
    assert run.checkpoint().manifest["arithmetic"].endswith(f"1 thread on {best}{amx}")


def test_a_host_keeps_its_process(prefix, new_run):
    """The program checks its own calls, and logs the first that is wrong."""
    host = build(prefix, Path(__file__).with_name("library_host.c"), "-D_GNU_SOURCE")
    for ranks, variables in [(1, {}), (2, {}), (2, {"HOST_USES_MPI": "1"})]:
        run = new_run(OWN_MODEL)
        run.command = [host]
        assert "finished at step 16" in run.train(ranks=ranks, env=variables)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("model", {"model_type": "llama"}, "declares a model of its own"),
        ("data.train", ["train.txt"], "has its own samples"),
        ("data.val", ["val.txt"], "may give a validation function"),
        ("data.token_dtype", "uint16", "has its own samples"),
        ("train.attention", "fused", "computes its model itself"),
        ("train.recompute", True, "keeps its own activations"),
        ("train.recompute_mlp", True, "keeps its own activations"),
        ("train.zero_stage", 3, "needs all its weights at once"),
        ("lora.rank", 4, "may add adapters to its model itself"),
        ("device", "cuda", "the program's tensors are on cpu"),
        ("train.freeze", 5, "must be"),
        ("train.freeze", ["w*"], "leaves nothing to train"),
        ("program", "python3 train.py", "a list of words"),
        ("program", ["python3", ":"], "a list of words"),
    ],
)
def test_keys_are_refused_with_the_reason(example_run, key, value, reason):
    run = example_run({key: value})
    log = run.train(expect=78)
    assert key in log and reason in log and not run.dir.exists()


def test_defaults_may_be_spelled_out(example_run):
    keys = {"train.recompute": False, "train.attention": "auto", "device": "AUTO", "data.val": []}
    run = example_run(keys | {"data.seq_len": 3, "train.steps": None, "train.epochs": 0.01})
    run.train()
    assert run.metrics()[-1]["tokens"] == 3 * 11 * len(run.metrics())


def test_muond_itself_says_who_trains_a_program(new_run):
    run = new_run(OWN_MODEL | {"program": ["./script"], "train.freeze": ["x"]})
    run.edit({"optimizer.groups": [{"name": "g", "match": ["w*"], "optimizer": "adamw"}]})
    assert "run that program itself, or muond --node" in run.train(expect=78)
    assert "run the program with --check" in run.train("--node", "--check")
    assert "optimizer.muon.lr" in run.edit({"optimizer.muon.lr": -1}).train("--node", expect=78)


def test_systemd_runs_the_program_on_every_node(prefix, example, example_run, network):
    machines = network.boot(2)
    for path in (example, prefix / "lib/libmuon.so.0"):
        shutil.copy(path, network.folder)
    keys = ENDLESS | {"train.sum_group": 1}
    cluster = {
        "cluster.nodes": [each.address for each in machines],
        "cluster.key_file": "cluster.key",
    }
    run = example_run(keys | cluster | {"program": ["nice", f"../..{SHARED}/{example.name}"]})
    for machine in machines:
        machine.configure(run)
        machine.systemctl("start")
    names = [machine.name for machine in machines]
    step = machines[1].wait_until(step=3, hosts=names)["step"]
    for machine in machines:
        assert machine.processes(f"^[./]*{SHARED / example.name} --supervised")
    machines[1].ctl("pause")
    assert machines[0].ctl("checkpoint")["step"] >= step
    assert_undisturbed(run, example_run(keys))


def make_wheel(folder, source, **variables):
    """Debian's pip and setuptools, with no download."""
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    output(*pip, "--wheel-dir", folder, source, **variables)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return wheel.name, folder / "site"


@pytest.fixture
def source(tmp_path):
    """pip builds in the folder that it is given, so it gets a copy, with a stand-in for the C."""
    for part in ("clients/python", "packaging/python"):
        shutil.copytree(ROOT / part, tmp_path / "source" / part, ignore=lambda *_: ["build"])
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "source")
    (tmp_path / "source/lib").mkdir()
    (tmp_path / "source/lib/muon.h").touch()
    (tmp_path / "source/CMakeLists.txt").write_text('message(FATAL_ERROR "no MPI here")')
    return tmp_path / "source"


def test_the_client_installs_where_the_engine_cannot_be_built(source, tmp_path):
    name, site = make_wheel(tmp_path, source / "clients/python")
    assert name.endswith("-py3-none-any.whl")
    output(sys.executable, "-c", "from muond import Client", PYTHONPATH=site)
    use = "import muond.torch.library as it; it.library()"
    message = output(sys.executable, "-c", use, PYTHONPATH=site, expect=1)
    packages = re.search(
        r"^packages=\((.*?)\)", (ROOT / "scripts/install-deps").read_text(), re.S | re.M
    )
    assert f"apt install {' '.join(packages[1].split())}\n" in message and "no MPI here" in message


def test_a_built_checkout_needs_only_the_path(source):
    (source / "build").symlink_to(BIN.parent)
    use = "import muond.torch.library as it; print(it.library()._name)"
    found = output(sys.executable, "-c", use, PYTHONPATH=source / "clients/python")
    assert Path(found.strip()).samefile(BIN.parent / "lib/libmuon.so.0")


@needs_pytorch
def test_both_examples_learn_with_a_wheel(prefix, source, tmp_path):
    name, site = make_wheel(tmp_path, source, MUOND_BUILD=BIN.parent)
    assert "-py3-none-linux_" in name
    shutil.rmtree(source)
    examples = shutil.copytree(prefix / "share/doc/muond/examples/pytorch", tmp_path / "examples")
    for script, steps, goal in [("vit", 60, 0.4), ("moe", 60, 2.6)]:  # guessing gives 1.4 and 5.5
        flags = ["--set", f"train.steps={steps}", "--set", "train.threads=1"]
        output(os.environ["MUOND_TORCH_PYTHON"], examples / f"{script}.py", *flags, PYTHONPATH=site)
        last = (examples / f"run-{script}/metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["val_loss"] < goal


def test_a_run_in_a_bucket_is_restored_and_loaded(example_run, bucket):
    """The last of this module, as the fixture leaves it in a network of its own."""
    steady, stored = example_run(), example_run()
    steady.train()
    flags = ["--run-dir", bucket.url("run")]
    stored.train(*flags, "--until", 5, ranks=2)
    assert "restored step 5" in stored.train(*flags)
    load = (
        "import ctypes, sys; from muond.torch.library import *;"
        "to = ctypes.create_string_buffer(4 * 8 * 16);"
        "place = PlaceFunction(lambda *_: ctypes.addressof(to));"
        "checked(library().muon_load(sys.argv[1].encode(), place, None)); print(to.raw.hex())"
    )
    places = {"PYTHONPATH": ROOT / "clients/python", "MUOND_LIBRARY": BIN.parent / "lib/libmuon.so"}
    found = output(sys.executable, "-c", load, bucket.url("run"), **places)
    assert bytes.fromhex(found) == steady.checkpoint().tensors["weight"].tobytes()
