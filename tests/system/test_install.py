"""cmake --install gives a prefix that works on its own."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import BIN, ENVIRONMENT, TIMEOUT, make_text, muonctl
from reference import muond, rows
from terminal import Terminal


@pytest.fixture(scope="module")
def prefix() -> Iterator[Path]:
    """Moved after the installation, to a folder that any user can read."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        subprocess.run(["cmake", "--install", BIN.parent, "--prefix", folder / "first"], check=True)
        yield (folder / "first").rename(folder / "moved")


def test_an_ordinary_user_trains(prefix: Path) -> None:
    home = prefix.with_name("home")
    home.mkdir()
    home.chmod(0o777)
    (home / "train.txt").write_text(make_text(20000, seed=1))
    script = """
        muond --init > run.json
        mpirun -np 2 --oversubscribe muond --config run.json --set device=cpu --until 2
        muond --config run.json --set device=cpu --until 3
        muonctl verify run
    """
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    places = {name: str(home) for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR")}
    subprocess.run(
        [*(user if os.geteuid() == 0 else []), "sh", "-ec", script],
        cwd=home,
        env=ENVIRONMENT | places | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"},
        timeout=TIMEOUT,
        check=True,
    )
    status = home / "run/status.json"
    assert json.loads(status.read_text())["step"] == 3 and status.stat().st_uid != 0


def test_the_manual_has_what_it_links_to(prefix: Path) -> None:
    pages = list((prefix / "share/doc/muond/docs").glob("*.md"))
    assert pages
    for page in pages:
        for path in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / path).exists(), f"{page.name}: {path}"


def test_the_version_names_back_ends_and_libraries() -> None:
    text = muond("--version").stdout
    assert re.match(r"muond \d+\.\d+\.\d+\+[0-9a-f]{8}\n", text)
    for line in [r"cpu: +\w+", r"cuda: +\S", r"mpi: +.*\d", r"libraries: libuv \d"]:
        assert re.search(f"^{line}", text, re.MULTILINE), text
    assert ("oneDNN" in text) == ("amx_bf16" in Path("/proc/cpuinfo").read_text())


def test_the_cuda_module_is_found(prefix: Path, tmp_path: Path) -> None:
    if not (BIN.parent / "lib/muond/cuda.so").exists():
        pytest.skip("built without CUDA")
    driver = ["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(driver, check=True)  # an empty one is enough to make muond look further
    text = subprocess.check_output(
        [prefix / "bin/muond", "--version"], env={"LD_LIBRARY_PATH": str(tmp_path)}, text=True
    )
    assert re.search(r"cuda: +built with CUDA \d+\.\d+, cuBLAS \d+\.\d+, NCCL 2\.\d+; ", text), text


def test_man_pages_describe_every_flag_command_and_key(prefix: Path) -> None:
    commands = rows(muonctl("--help").stdout)
    for name in [name for name in commands if name[0] != "-"]:
        commands |= rows(muonctl(name, "--help").stdout)
    for page, described in [
        ("man8/muond.8", rows(muond("--help").stdout)),
        ("man1/muonctl.1", commands),
        ("man5/muond.json.5", rows(muond("--keys").stdout)),
    ]:
        path = prefix / "share/man" / page
        lint = subprocess.run(
            ["mandoc", "-Tlint", "-Wwarning", path], capture_output=True, text=True
        )
        assert [line for line in lint.stdout.splitlines() if "missing date" not in line] == []
        shown = subprocess.check_output(["mandoc", "-Tascii", "-Owidth=999", path], text=True)
        words = " ".join(re.sub(".\b", "", shown).split())
        assert len(described) > 10
        for name, text in described.items():
            assert " ".join([name, *text.split()]) in words


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion(prefix: Path, tmp_path: Path, shell: str) -> None:
    assert shutil.which(shell), "run scripts/install-deps test"
    (tmp_path / "odd $(name).json").touch()
    command, setup = {
        "bash": (["bash", "--norc"], f". {prefix}/share/bash-completion/completions/muonctl"),
        "zsh": (
            ["zsh", "-f"],
            f"fpath+={prefix}/share/zsh/site-functions; autoload compinit; compinit -uD",
        ),
    }[shell]
    path = f"{prefix}/bin:{os.environ['PATH']}"
    with Terminal(command, PATH=path, HOME=str(tmp_path)) as terminal:
        terminal.tmux("send-keys", f"cd; PS1='> '; {setup}; echo $((6 * 7)) ready", "Enter")
        terminal.wait_for("42 ready")
        for typed, added in [
            ("muonctl wat", "ch"),
            ("muonctl --run-dir stop resume --sk", "ip-steps"),
            ("muonctl set train.s", "teps="),
            ("muonctl get train.ze", "ro_stage"),
            ("muonctl rel", "oad"),
            ("muonctl stop --i", "f-saved"),
            ("muond --set train.ze", "ro_stage="),
            ("muond --init f", "inetune"),
            ("muond --conf", "ig"),
            ("muond --config o", r"dd\ \$\(name\).json"),
            ("muonctl inspect o", r"dd\ \$\(name\).json"),
        ]:
            terminal.tmux("send-keys", "C-u", typed, "Tab")
            terminal.wait_for(f"> {typed}{added}\n")
