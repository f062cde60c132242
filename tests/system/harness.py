"""Drives the real muond and muonctl, and reads what they write."""

import contextlib
import copy
import json
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("MUOND_BIN", ROOT / "build/bin")).resolve()
TIMEOUT = 120  # seconds; only a hang takes this long
TIMING_FREE = ("step", "tokens", "loss", "lr", "grad_norm", "skipped", "val_loss", "loss_scale")

ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}

# Odd and prime sizes, a short last micro-batch, and a tensor with fewer rows than five ranks need.
CONFIG = {
    "seed": 1,
    "device": "cpu",
    "model": {
        "model_type": "llama",
        "vocab_size": 257,
        "hidden_size": 18,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "data": {"train": ["train.txt"], "val": ["val.txt"], "seq_len": 19},
    "train": {"steps": 16, "batch_size": 11, "micro_batch_size": 2, "threads": 1},
    "optimizer": {
        "muon": {"lr": 0.02, "weight_decay": 0.01},
        "adamw": {"lr": 0.005, "weight_decay": 0.01},
    },
    "schedule": {"kind": "linear", "warmup_steps": 3},
}
ENDLESS = {"train.steps": 10**9}


def make_text(size, seed):
    words = "the a quick lazy red fox dog owl sees follows greets and then sleeps near".split()
    chosen = random.Random(seed).choices(words, k=size)
    return " ".join(chosen)[:size]


def wait_for(condition, what="the condition"):
    """Return the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def muonctl(*words, expect=0, **options):
    command = [BIN / "muonctl", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert expect is None or done.returncode == expect, done.stdout + done.stderr
    return done


def widen(raw, dtype):
    if dtype == "BF16":
        return (np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(raw, {"F32": "<f4", "F16": "<f2"}[dtype]).astype("<f4")


def read_safetensors(path):
    """Return each tensor in fp32."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    tensors = {}
    for name, entry in json.loads(raw[8:start]).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            values = widen(raw[start + begin : start + end], entry["dtype"])
            tensors[name] = values.reshape(entry["shape"])
    return tensors


class Checkpoint:
    def __init__(self, path):
        self.path = Path(path).resolve()
        self.manifest = json.loads((self.path / "manifest.json").read_text())
        files = [read_safetensors(self.path / file["name"]) for file in self.manifest["files"]]
        self.tensors = {
            name: np.concatenate([file[name] for file in files])
            for name in self.manifest["tensors"]
        }

    def group(self, name):
        return next(group for group in self.manifest["groups"] if group["name"] == name)

    def write_manifest(self):
        """Save changes to `manifest`, as someone who edits it would."""
        (self.path / "manifest.json").write_text(json.dumps(self.manifest))
        (self.path / "manifest.xxh").unlink(missing_ok=True)

    def differing(self, other):
        """The names of the tensors whose bits are not the other's."""
        assert self.tensors.keys() == other.tensors.keys()
        return [n for n, t in self.tensors.items() if t.tobytes() != other.tensors[n].tobytes()]


class Connection:
    """A raw client of the control socket."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT)
        self.socket.connect(str(path))
        self.lines = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lines.close()
        self.socket.close()

    def send(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.socket.sendall(json.dumps(request).encode() + b"\n")

    def receive(self):
        return json.loads(self.lines.readline())

    def call(self, method, **params):
        self.send(method, **params)
        return self.receive()["result"]


class Daemon:
    """muond on some ranks. One rank runs without a launcher. None unsets a variable."""

    def __init__(self, run, flags, ranks, environment, options):
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
        command = [*run.command, "--config", run.config_path, "--run-dir", run.dir]
        variables = os.environ | ENVIRONMENT | environment
        self.run, self.ranks = run, ranks
        self.log_path = run.folder / f"{run.dir.name}-{len(run.daemons)}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                (launcher if ranks > 1 else []) + command + [str(flag) for flag in flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={name: value for name, value in variables.items() if value is not None},
                **options,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def pids(self):
        """The ranks' processes."""
        if self.ranks == 1:
            return [self.process.pid]
        children = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return sorted(int(pid) for path in children for pid in path.read_text().split())

    def cpu_ticks(self):
        """The processor time of the first rank, in clock ticks."""
        fields = Path(f"/proc/{self.pids()[0]}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def wait_until(self, state=None, step=0):
        """Return the first status in `state` (by default, any after the start) from `step` on."""

        def reached():
            assert self.process.poll() is None, self.log
            done = muonctl("--run-dir", self.run.dir, "--json", "status", expect=None)
            status = json.loads(done.stdout) if done.returncode == 0 else {}
            states = [state] if state else ["running", "paused"]
            return status.get("state") in states and status["step"] >= step and status

        return wait_for(reached, f"{state} at step {step}")

    def wait(self, expect=0):
        status = self.process.wait(TIMEOUT)
        assert expect is None or status == expect, f"exit status {status}\n{self.log}"
        return self.log

    def kill_ranks(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):  # mpirun ends the rest after the first
                os.kill(pid, signal.SIGKILL)

    def kill(self):
        if self.process.poll() is None:
            self.kill_ranks()
            self.process.kill()
        self.process.wait()


class Run:
    """A config file and a run's folder."""

    def __init__(self, folder, name, keys):
        self.folder, self.dir = folder, folder / name
        self.config_path = folder / f"{name}.json"
        self.config = copy.deepcopy(CONFIG)
        self.command = [BIN / "muond"]
        self.daemons = []
        self.edit(keys)

    def edit(self, keys):
        """Change the config file. `keys` maps paths such as "train.steps"; None removes one."""
        for path, value in keys.items():
            *sections, key = path.split(".")
            section = self.config
            for name in sections:
                section = section.setdefault(name, {})
            section[key] = copy.deepcopy(value)
            if value is None:
                del section[key]
        self.config_path.write_text(json.dumps(self.config, indent=1))
        return self

    def start(self, *flags, ranks=1, env=None, **options):
        self.daemons.append(Daemon(self, flags, ranks, env or {}, options))
        return self.daemons[-1]

    def train(self, *flags, expect=0, **options):
        """Run muond to its end, and return its log."""
        return self.start(*flags, **options).wait(expect)

    def ctl(self, *words, expect=0):
        """Return muonctl's result, or its complaint if it is expected to fail."""
        done = muonctl("--run-dir", self.dir, "--json", *words, expect=expect)
        return json.loads(done.stdout) if expect == 0 else done.stderr

    def names(self):
        return sorted(path.name for path in (self.dir / "checkpoints").glob("*-step-*"))

    def checkpoint(self, name="latest"):
        return Checkpoint(self.dir / "checkpoints" / name)

    def metrics(self):
        return [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]

    def history(self):
        """The metrics that do not depend on the clock."""
        return [{key: line.get(key) for key in TIMING_FREE} for line in self.metrics()]


def assert_same_run(found, expected):
    """Every tensor and every logged number has the same bits."""
    a, b = found.checkpoint(), expected.checkpoint()
    for key in ("step", "updates", "tokens", "data", "loss_scale"):
        assert a.manifest[key] == b.manifest[key], key
    assert a.manifest["updates"] > 0
    assert a.differing(b) == []
    assert found.history() == expected.history()


def assert_undisturbed(found, steady):
    """`steady`, a new run, reaches the same bits with no interruption."""
    steady.train("--until", found.checkpoint().manifest["step"])
    assert_same_run(found, steady)
