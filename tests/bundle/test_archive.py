"""The bundle, in a chroot that has glibc and nothing else: no shell, no Python, no /etc."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import BIN, CONFIG, ROOT, TIMEOUT, make_text, wait_for
from reports import Report

HOME = Path("/opt/my tools, v2/muond")
GLIBC = ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
UNSHARE = ["unshare", "--map-root-user"][: 1 + (os.geteuid() != 0)] + ["--mount", "--net"]
MODULE = BIN.parent / "lib/muond/cuda.so"

ENTER = """
set -e
root=$1
shift
ip link set lo up
mount --rbind /proc "$root/proc"
mount --rbind /dev "$root/dev"
while [ "$1" != -- ]; do mount --bind -o ro "$1" "$root$2"; shift 2; done
shift
exec env -i "$@"
"""


def libraries_of(program):
    listing = subprocess.check_output(["ldd", program], text=True)
    return {Path(path).name: Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


class Chroot:
    """Its mounts exist only for a command, in a namespace with no network but loopback."""

    def __init__(self, root, unpacked):
        self.root = root
        self.mounts = []
        for folder in "proc", "dev", "tmp", "work", "usr/bin":
            (root / folder).mkdir(parents=True)
        system = libraries_of("/bin/sh")
        self.libraries = system["libc.so.6"].parent
        loader = next(path for name, path in system.items() if name.startswith("ld-"))
        for path in loader, *(self.libraries / name for name in GLIBC):
            self.copy(path, path)
        shutil.copytree(unpacked, self.path(HOME), copy_function=os.link)

    def path(self, inside):
        path = self.root / Path(inside).relative_to("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def copy(self, source, inside):
        shutil.copy(source, self.path(inside))

    def mount(self, source, inside):
        self.path(inside).touch()
        self.mounts += [source, inside]

    def command(self, *words, **variables):
        settings = [f"{name}={value}" for name, value in ({"PATH": "/usr/bin"} | variables).items()]
        enter = [*UNSHARE, "sh", "-c", ENTER, "sh", self.root, *self.mounts, "--", *settings]
        inside = [shutil.which("unshare"), "--root", self.root, "--wd", "/work"]
        return [str(word) for word in [*enter, *inside, *words]]

    def run(self, *words, expect=0, **variables):
        command = self.command(*words, **variables)
        done = subprocess.run(command, capture_output=True, text=True, timeout=4 * TIMEOUT)
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    def write_config(self, **sections):
        self.path("/work/train.txt").write_text(make_text(20000, seed=1))
        self.path("/work/val.txt").write_text(make_text(400, seed=2))
        self.path("/work/run.json").write_text(json.dumps(CONFIG | {"run_dir": "run"} | sections))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    if not shutil.which("dpkg-query"):
        pytest.skip("this is not a Debian system")
    folder = tmp_path_factory.mktemp("archive")
    command = [ROOT / "scripts/bundle", "a bundle.tar.gz"]
    subprocess.run(command, cwd=folder, env=os.environ | {"BUILD": str(BIN.parent)}, check=True)
    (made,) = folder.iterdir()
    return made


@pytest.fixture(scope="module")
def unpacked(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder / "muond"


@pytest.fixture
def chroot(unpacked, tmp_path):
    if subprocess.run([*UNSHARE, "true"]).returncode != 0:
        pytest.skip("namespaces cannot be made here")
    return Chroot(tmp_path, unpacked)


def test_it_is_one_small_folder(archive):
    assert archive.stat().st_size < 32 * 2**20
    with tarfile.open(archive) as packed:
        names = packed.getnames()
    assert {name.split("/")[0] for name in names} == {"muond"}
    assert not any("libdnnl" in name or "libgomp" in name for name in names)
    for program in "bin/muond", "bin/muonctl", "bin/mpirun", "gpu-check":
        assert f"muond/{program}" in names
    assert ("muond/lib/muond/cuda.so" in names) == MODULE.exists()
    assert not [name for name in names if re.search(r"cuda_sim|libc\.so|libcublas|libnccl", name)]


def test_it_asks_for_no_newer_glibc_than_the_manual_says(unpacked):
    files = [path for path in unpacked.rglob("*") if path.is_file()]
    binaries = [path for path in files if path.read_bytes()[:4] == b"\x7fELF"]
    needs = subprocess.check_output(["readelf", "--version-info", *binaries], text=True)
    newest = max(int(minor) for minor in re.findall(r"Name: GLIBC_2\.(\d+)", needs))
    if 'VERSION_ID="12"' not in Path("/etc/os-release").read_text():
        pytest.skip("the manual's figure is for a bundle from Debian 12")
    assert f"glibc 2.{newest} or later" in (ROOT / "docs/gpu-check.md").read_text()


def test_each_library_has_its_licence(unpacked):
    licenses = unpacked / "share/licenses"
    libraries = [path.name for path in unpacked.glob("lib/*.so.*")]
    assert len(libraries) > 10
    search = ["dpkg-query", "--search", *(f"*/{name}" for name in libraries)]
    owners = subprocess.check_output(search, text=True).splitlines()
    for library in libraries:
        packages = {line.split(":")[0] for line in owners if line.endswith(f"/{library}")}
        (package,) = [name for name in packages if (licenses / name).exists()]
        assert "copyright" in (licenses / package).read_text().lower()
        assert f"  {package}: " in (licenses / "README").read_text()
    assert (licenses / "common-licenses/GPL-3").exists()


@pytest.mark.parametrize("arguments", [[], ["bundle.zip"], ["no/folder.tar.gz"]])
def test_a_bad_name_is_refused_before_the_build(tmp_path, arguments):
    command = [ROOT / "scripts/bundle", *arguments]
    environment = os.environ | {"BUILD": str(tmp_path / "build")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode != 0 and re.match(r"usage: |.*cannot write the file", done.stderr)
    assert list(tmp_path.iterdir()) == []


def test_it_trains_through_links_and_beside_another_mpi(chroot):
    chroot.write_config()
    for link, program in {"train": "muond", "mpirun": "mpirun", "muonctl": "muonctl"}.items():
        chroot.path(f"/usr/bin/{link}").symlink_to(HOME / "bin" / program)
    chroot.path("/opt/hpc/libmpi.so.40").write_text("the machine's own, which would not load")
    other = {"LD_LIBRARY_PATH": "/opt/hpc", "OPAL_PREFIX": "/opt/hpc"}
    two = chroot.run("mpirun", "-np", 2, "muond", "--config", "run.json", "--until", 2, **other)
    assert (
        "ranks: 2 on" in two.stderr and "-----" not in two.stderr
    )  # how Open MPI frames a warning
    assert "on the same bits" in chroot.run("train", "--config", "run.json", "--until", 3).stderr
    assert "step-3" in chroot.run("muonctl", "verify", "run").stdout


def test_the_node_daemon_launches_its_ranks(chroot):
    chroot.write_config(cluster={"ranks_per_node": 2})
    node = subprocess.Popen(chroot.command(HOME / "bin/muond", "--node", "--config", "run.json"))

    def finished():
        assert node.poll() is None
        path = chroot.path("/work/run/status.json")
        status = json.loads(path.read_text()) if path.exists() else {}
        return status.get("state") == "finished" and status

    try:
        assert wait_for(finished)["ranks"] == 2
    finally:
        node.terminate()
        node.wait(TIMEOUT)


def test_gpu_check_on_the_simulator(chroot, simulator):
    chroot.copy(simulator, "/opt/simulator.so")
    words = [HOME / "gpu-check", 0.5, "--bandwidth", 10, "--workload", "simulator"]
    card = {"MUOND_CUDA_MODULE": "/opt/simulator.so", "MUOND_SIM_GPUS": 1}
    chroot.run(*words, **card)
    report = Report(chroot.path("/work/gpu-check.md"))
    passed = dict.fromkeys(["self-test", "resume", "repeat", "nccl", "operations"], "passed")
    assert report.verdicts == passed | {"sanitizer": "skipped", "speed": "incomplete"}
    assert report["machine"].startswith("1 x simulator")
    assert re.search(r"fused attention backward +ok", report["self-test"])
    assert report["resume"].count("tensors are identical") == 3
    assert "2 ranks on one card" in report["nccl"]
    assert "compute-sanitizer is neither on the PATH" in report["sanitizer"]
    assert re.search(r"unfused attention forward .*% by bytes", report["operations"])
    assert re.search(r"muond, 1 GPU +\d+ tokens/s.*% of peak", report["speed"])
    assert "PyTorch is left out: there is no python3" in report["speed"]
    assert list(chroot.path("/tmp").iterdir()) == []

    chroot.run(*words, "nccl", "repeat", expect=1, MUOND_SIM_FAULT="garble", **card)
    again = Report(chroot.path("/work/gpu-check.md"))
    assert again.verdicts == report.verdicts | {"nccl": "FAILED"}
    assert "arrived damaged" in again["nccl"] and again["resume"] == report["resume"]


def test_gpu_check_names_all_that_is_missing(chroot):
    chroot.run(HOME / "gpu-check", expect=1)
    report = Report(chroot.path("/work/gpu-check.md"))
    assert list(report.verdicts.values()) == ["FAILED"] * 7
    assert "the NVIDIA driver is missing" in report["speed"]
    if MODULE.exists():
        assert re.search(r"cuBLAS \d+ \(libcublas.so.\d+\) is missing", report["machine"])
        assert "NCCL 2 (libnccl.so.2) is missing" in report["machine"]


SITE = "/opt/my venv [1]/site-packages"


@pytest.fixture
def nvidia(chroot):
    """Adds a driver, a shell and a Python, and returns the real cuBLAS, cuBLASLt and NCCL."""
    if not MODULE.exists():
        pytest.skip("built without CUDA")
    driver = chroot.path(chroot.libraries / "libcuda.so.1")
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", driver], check=True)
    chroot.copy("/bin/sh", "/bin/sh")
    chroot.path("/usr/bin/python3").symlink_to(HOME / "libexec/python3")
    found = libraries_of(MODULE)
    return [path for name, path in found.items() if name.startswith(("libcublas", "libnccl"))]


@pytest.mark.parametrize(
    ("cublas", "nccl"),
    [
        (f"{SITE}/nvidia/cublas/lib", f"{SITE}/nvidia/nccl/lib"),
        (f"{SITE}/nvidia/cu13/lib", f"{SITE}/nvidia/nccl/lib"),
        ("/usr/local/cuda-13.1/lib64", "/usr/lib"),
    ],
)
def test_it_finds_nvidias_libraries(chroot, nvidia, cublas, nccl):
    for library in nvidia:
        chroot.mount(library, f"{nccl if 'nccl' in library.name else cublas}/{library.name}")
    for launcher in [], [HOME / "bin/mpirun", "-np", 1]:
        done = chroot.run(*launcher, HOME / "bin/muond", "--version", PYTHONPATH=SITE)
        assert re.search(r"cuda: +built with CUDA", done.stdout) and "missing" not in done.stderr


def test_the_systems_libraries_come_before_pytorchs(chroot, nvidia):
    chroot.copy(chroot.libraries / "libgcc_s.so.1", "/usr/lib/libgcc_s.so.1")  # cuBLAS needs it
    for library in nvidia:
        chroot.mount(library, f"/usr/lib/{library.name}")
        chroot.mount(library, f"{SITE}/nvidia/cu13/lib/{library.name}")
    found = chroot.run(HOME / "libexec/find-libraries", PYTHONPATH=SITE).stdout
    assert found.count(" is /usr/lib/lib") == 2


def test_it_names_a_cublas_of_another_major_version(chroot, nvidia):
    other = f"{SITE}/nvidia/cublas/lib/libcublas.so.11"
    chroot.path(other).touch()
    chroot.path("/work/glob.py").write_text("raise SystemExit")  # Python must not import this
    chroot.write_config(device="cuda")
    train = [HOME / "bin/mpirun", "-np", 2, "muond", "--config", "run.json"]
    done = chroot.run(*train, expect=None, PYTHONPATH=SITE)
    assert done.returncode != 0
    assert done.stderr.count(f"is missing: {other} is another major version") == 1
    assert done.stderr.count("NCCL 2 (libnccl.so.2) is missing: neither the system nor") == 1
