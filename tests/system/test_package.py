"""The Debian package, from its installation under real systemd to its removal."""

import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN, make_text
from machines import SHARED, Network

DPKG = ("dpkg", "--no-triggers", "--force-unsafe-io")  # the index of man pages takes long


@pytest.fixture(scope="module")
def package(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("this is not a Debian system")
    folder = tmp_path_factory.mktemp("package")
    subprocess.run(["cpack", "--config", BIN.parent / "CPackConfig.cmake"], cwd=folder, check=True)
    return next(folder.glob("muond_*.deb"))


def test_it_needs_no_gpu(package: Path) -> None:
    depends = subprocess.check_output(["dpkg-deb", "--field", package, "Depends"], text=True)
    assert "openmpi-bin" in depends
    assert not any(name in depends for name in ("cuda", "cublas", "nccl", "nvidia"))
    contents = subprocess.check_output(["dpkg-deb", "--contents", package], text=True)
    assert ("./usr/lib/muond/cuda.so" in contents) == (BIN.parent / "lib/muond/cuda.so").exists()
    for path in ("man/man8/muond.8.gz", "zsh/vendor-completions/_muond", "doc/muond/README.md"):
        assert f"./usr/share/{path}\n" in contents


def test_it_only_suggests_onednn(package: Path) -> None:
    def field(name: str) -> str:
        return subprocess.check_output(["dpkg-deb", "--field", package, name], text=True)

    assert "libdnnl" in field("Suggests")
    assert not any(name in field("Depends") + field("Recommends") for name in ("dnnl", "gomp"))


def test_a_text_file_is_all_that_the_service_needs(package: Path, network: Network) -> None:
    (machine,) = network.boot()
    machine.run("sh", "-c", "rm /usr/bin/muon* /lib/systemd/system/muond* && userdel muond")
    shutil.copy(package, network.folder)
    machine.run(*DPKG, "--install", SHARED / package.name)
    assert machine.show("ActiveState") == "inactive"

    machine.write("/var/lib/muond/train.txt", make_text(20000, seed=1))
    machine.run("sed", "-i", 's/"batch_size": [0-9]*/"batch_size": 1/', "/etc/muond/muond.json")
    machine.systemctl("start")
    machine.wait_until(step=1)
    machine.run("useradd", "--groups", "muond", "operator1")
    line = machine.run("runuser", "-u", "operator1", "--", "muonctl", "watch", "--once")
    assert " running; " in line and "time: compute" in line

    machine.run(*DPKG, "--remove", "muond")
    assert machine.processes("muond --") == []
    assert '"batch_size": 1,' in machine.run("cat", "/etc/muond/muond.json")
    machine.run(*DPKG, "--purge", "muond")
    machine.run("test", "!", "-e", "/etc/muond/muond.json")
    machine.run("test", "-f", "/var/lib/muond/run/checkpoints/latest/manifest.json")
