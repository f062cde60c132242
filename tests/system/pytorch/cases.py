"""Checks of muond.torch that share one process, since importing PyTorch is slow.

usage: cases.py FOLDER CASE...     Prints "passed CASE" or "failed CASE" for each.
"""

import copy
import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import muond
import muond.torch
import numpy as np
import torch
from muond.torch.roles import assign_roles
from torch import nn

SAMPLES = 23
CONFIG = {"train": {"steps": 6, "batch_size": 7, "micro_batch_size": 2}}
INPUTS = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))


def network(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 4))


def copying(model):
    return lambda indices: (model(INPUTS[indices]) - INPUTS[indices]).square().mean()


def train(model, run, *flags, loss=None, samples=SAMPLES, **options):
    args = ["--run-dir", run, *flags]
    return muond.torch.train(model, loss or copying(model), samples, "c.json", args, **options)


def manifest(run):
    return json.loads(Path(run, "checkpoints/latest/manifest.json").read_text())


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").open()]


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.dtype == expected[name].dtype, name
        assert torch.equal(tensor, expected[name]), name


def assert_refused(message, call):
    try:
        call()
    except muond.Error as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"nothing says: {message}")


def shares_memory():
    model, seen = network(), []
    before = copy.deepcopy(model.state_dict())
    addresses = [each.data_ptr() for each in model.parameters()]

    def loss(indices):
        assert [each.data_ptr() for each in model.parameters()] == addresses
        seen.extend(indices.tolist())
        return copying(model)(indices)

    assert train(model, "run", "--check") == 0
    assert_equal(model.state_dict(), before)
    assert train(model, "run", loss=loss) == 0
    assert sorted(seen[:SAMPLES]) == list(range(SAMPLES)) != seen[:SAMPLES]
    assert not any(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert_equal(muond.torch.load("run"), model.state_dict())
    other = network(seed=5)
    assert train(other, "run", "--check") == 0
    assert_equal(other.state_dict(), network(seed=5).state_dict())
    assert train(other, "run") == 0
    assert_equal(other.state_dict(), model.state_dict())


def follows_plain_pytorch():
    """All of a batch's short and full micro-batches must add up to the gradient of its mean."""
    model, plain = network(), network()
    group = {"name": "all", "match": ["*"], "optimizer": "adamw", "lr": 0.01, "eps": 0.1}
    flags = ["--set", f"optimizer.groups={json.dumps([group])}", "--set", "data.shuffle=false"]
    assert train(model, "run", *flags, "--set", "train.grad_clip=0") == 0
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.95), 0.1, weight_decay=0)
    for step, found in enumerate(losses("run")):
        optimizer.zero_grad()
        loss = copying(plain)((7 * step + torch.arange(7)) % SAMPLES)
        loss.backward()
        optimizer.step()
        assert abs(found - loss.item()) < 1e-6
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


def stacks_are_separate_matrices():
    first = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    stacked, apart = nn.ParameterList([first.clone()]), nn.ParameterList(list(first.clone()))

    def loss(matrices):
        return lambda i: sum((INPUTS[i] @ m.T * n).sin().mean() for n, m in enumerate(matrices()))

    normuon = ["--set", "muon.normuon_beta=0.9"]  # whose state is each matrix's own, too
    assert train(stacked, "stacked", *normuon, loss=loss(lambda: stacked[0])) == 0
    assert train(apart, "apart", *normuon, loss=loss(lambda: apart)) == 0
    assert torch.equal(stacked[0], torch.stack(list(apart)))
    assert torch.equal(stacked[0][0], first[0]) and not torch.equal(stacked[0][1], first[1])


def ends_with_the_tail_average():
    """Validating it between the steps must leave the training as it is."""
    for dtype in ("bf16", "fp32"):
        plain, model = network(), network()
        flags = ["--set", f"train.dtype={dtype}", "--set", "train.eval_every=1"]
        assert train(plain, f"plain-{dtype}", *flags) == 0
        flags += ["--set", "optimizer.tail_average_steps=3"]
        assert train(model, dtype, *flags, val_loss=copying(model), val_samples=SAMPLES) == 0
        assert losses(dtype) == losses(f"plain-{dtype}")
        assert not any(map(torch.equal, model.parameters(), plain.parameters()))
    model = network(seed=5)
    assert train(model, "fp32", *flags) == 0
    assert_equal(muond.torch.load("fp32"), model.state_dict())
    loss = copying(model)(torch.arange(SAMPLES)).item()
    assert abs(manifest("fp32")["metrics"]["val_loss"] - loss) < 1e-6


def roles():
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(9, 4),
            "lm_head": nn.Linear(4, 9),
            "audio": nn.Conv1d(4, 4, 3),
            "norm": nn.LayerNorm([3, 4]),
            "last": nn.Linear(4, 4),
        }
    )
    shapes = {"cls_token": (1, 1, 4), "pos": (5, 4), "w1": (3, 4, 4), "w1_bias": (3, 4), "t": ()}
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def named(module, role):
        found = assign_roles(module)
        return {name for name, each in module.named_parameters() if found[id(each)].name == role}

    assert named(model, "MATRIX") == {"audio.weight", "last.weight"}
    assert named(model, "STACK") == {"w1"}
    assert named(model, "TABLE") == {"words.weight", "lm_head.weight", "cls_token", "pos"}
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    assert named(normed, "MATRIX") == {"parametrizations.weight.original1"}
    assert named(network(), "TABLE") == {"2.weight"}
    assert named(nn.Sequential(*(nn.TransformerEncoderLayer(4, 1) for _ in "ab")), "TABLE") == set()


class Odd(nn.Module):
    """Has buffers of every kind, and assigns one of them anew in each pass."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.register_buffer("average", torch.zeros(6))
        self.register_buffer("flags", torch.rand(3) < 0.5)
        self.register_buffer("huge", torch.tensor([2**62 + 1, -1]))
        self.register_buffer("turns", torch.randn(2, 1, 2, dtype=torch.complex64))
        self.register_buffer("nothing", torch.zeros(0, 2))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return x - self.average


def buffers_go_on_from_a_whole_step():
    steady, broken, restarted = (network(nn.BatchNorm1d(6), Odd(s), seed=s) for s in (0, 0, 9))
    flags, calls = ("--set", "train.batch_size=12"), []

    def interrupted(indices):
        calls.append(indices)
        if len(calls) == 14:
            os.kill(os.getpid(), signal.SIGINT)
        return copying(broken)(indices)

    assert train(steady, "steady", *flags) == 0
    assert train(broken, "broken", *flags, loss=interrupted) == 75
    assert_equal(muond.torch.load("broken"), broken.state_dict())
    assert train(restarted, "broken", *flags) == 0
    assert_equal(restarted.state_dict(), steady.state_dict())
    assert_equal(muond.torch.load("broken"), steady.state_dict())


class Delay(nn.Module):
    """Assigns one buffer to another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("before", torch.tensor(0))

    def forward(self, x):
        self.before, self.count = self.count, self.count + 1
        return x


def assigned_buffers_survive_an_exception():
    model = network(Delay())

    def loss(indices):
        mean = copying(model)(indices)
        assert model[1].count < 7
        return mean

    assert train(model, "run", loss=loss) == 1
    assert (model[1].before, model[1].count) == (3, 4)
    assert_equal(muond.torch.load("run"), model.state_dict())


def an_outer_autocast_sees_new_weights():
    outer, inner = network(), network()
    with torch.autocast("cpu"):
        assert train(outer, "outer") == 0
    assert train(inner, "inner", loss=torch.autocast("cpu")(copying(inner))) == 0
    assert_equal(outer.state_dict(), inner.state_dict())


class Irregular(nn.Module):
    """Draws from every global generator, and has parameters in unusual forms."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.turned = nn.Parameter(torch.randn(5, 3).T)
        self.sometimes = nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("order", torch.randperm(5))

    def forward(self, indices):
        images = INPUTS[indices].view(-1, 1, 2, 2).repeat(1, 2, 1, 1).to(self.gain.dtype)
        x = nn.functional.dropout(self.conv(images).flatten(1) @ self.turned)[:, self.order]
        x = self.sometimes(x) if random.random() < 0.5 else x
        return (self.gain * x - np.random.rand()).float().square().mean()


def irregular_models():
    """The test compares these runs between rank counts."""
    for dtype in ("float32", "bfloat16"):
        model = Irregular().to(getattr(torch, dtype))
        assert train(model, dtype, "--until", 3, loss=model) == 0
        assert train(model, dtype, loss=model) == 0
        first, last = Irregular().to(getattr(torch, dtype)), muond.torch.load(dtype)
        assert not any(torch.equal(each, last[name]) for name, each in first.named_parameters())
        bits = {name: each.tolist() for name, each in last.items()}
        sys.stderr.write(f"weights: {bits}\n")


def an_exception_keeps_the_last_whole_step():
    model, steady, calls = network(), network(), []

    def loss(indices):
        calls.append(indices)
        if len(calls) == 6 and muond.torch.rank() == int(os.environ["FAILING_RANK"]):
            raise KeyError("no such sample")
        return copying(model)(indices)

    assert train(model, "run", loss=loss) == 1
    step = manifest("run")["step"]
    assert step in (1, 2) and train(steady, "steady", "--until", step) == 0
    assert_equal(muond.torch.load("run"), steady.state_dict())
    assert_equal(model.state_dict(), steady.state_dict())


def gives_back_what_it_took():
    model, caught, modes = network(nn.Dropout(), nn.Dropout().eval()), [], set()
    signal.signal(signal.SIGTERM, lambda *_: caught.append("term"))
    torch.set_num_threads(2)
    state = torch.get_rng_state()

    def loss(indices):
        modes.add((model[1].training, model[2].training, torch.is_grad_enabled()))
        assert torch.get_num_threads() == 1
        return copying(model)(indices)

    assert train(model, "run", loss=loss, val_loss=loss, val_samples=3) == 0
    assert modes == {(True, False, True), (False, False, False)}
    assert model[1].training and not model[2].training
    assert torch.get_num_threads() == 2 and torch.equal(torch.get_rng_state(), state)
    signal.raise_signal(signal.SIGTERM)
    assert caught == ["term"]


def other_threads_are_other_bits():
    model, threads = network(), set()

    def loss(indices):
        threads.add(torch.get_num_threads())
        return copying(model)(indices)

    assert train(model, "run", "--until", 2) == 0
    assert train(model, "run", "--set", "train.threads=2", loss=loss) == 0
    assert threads == {2}


def verification_catches_a_stray_generator():
    model, stray = network(), torch.Generator()

    def loss(indices):
        return copying(model)(indices) * torch.rand(1, generator=stray)

    seeded = network(nn.Dropout())
    assert train(seeded, "seeded", "--set", "train.verify_every=1") == 0
    assert train(model, "stray", "--set", "train.verify_every=1", loss=loss) == 75


def half_precision():
    for dtype in ("bf16", "fp16"):
        model = network(nn.LayerNorm(6))
        flags = ["--set", f"train.dtype={dtype}", "--set", "loss_scale.initial_scale_power=8"]
        assert train(model, dtype, *flags) == 0
        kind = torch.bfloat16 if dtype == "bf16" else torch.float16
        masters = muond.torch.load(dtype)
        assert_equal(model.state_dict(), {k: v.to(kind).float() for k, v in masters.items()})
    model, exact = network(nn.LayerNorm(6)).bfloat16(), network(nn.LayerNorm(6))
    assert train(model, "own") == train(exact, "exact") == 0
    assert manifest("own")["settings"]["train.dtype"] == "bf16"
    assert_equal(model.state_dict(), {k: v.bfloat16() for k, v in muond.torch.load("own").items()})
    for run in ("bf16", "fp16", "own"):
        torch.testing.assert_close(losses(run), losses("exact"), atol=0.02, rtol=0)


def freezing_can_change():
    model = network()
    model[0].weight.requires_grad_(False)
    assert train(model, "run", "--until", 2) == 0
    assert torch.equal(model[0].weight, network()[0].weight)
    model[0].requires_grad_(True)
    assert train(model, "run", "--set", 'resume.override=["train.freeze"]') == 0
    assert not torch.equal(model[0].weight, network()[0].weight)


def mistakes():
    model = network()
    assert train(model, "run", "--until", 1) == 0
    assert train(model, "run", samples=SAMPLES - 1) == 78
    assert train(network(nn.Linear(6, 6)), "run") == 78
    assert train(model, "run", loss=lambda i: model(INPUTS[i])) == 1
    assert train(model, "run", loss=lambda i: copying(model)(i).item()) == 1
    assert train(model, "run", loss=lambda i: sys.exit(0)) == 1
    assert manifest("run")["step"] == 1
    table = nn.Embedding(SAMPLES, 4, max_norm=0.1)
    assert train(table, "table", loss=lambda i: table(i).sum()) == 1
    assert_refused("float64", lambda: train(network().double(), "x"))
    model[2].weight = nn.Parameter(model[0].weight.T)
    assert_refused("shares memory with 0.weight", lambda: train(model, "x"))
    model = network()
    assert_refused("no shape yet", lambda: train(nn.LazyLinear(3), "x"))
    assert_refused("requires a gradient", lambda: train(network().requires_grad_(False), "x"))
    assert_refused("number of samples", lambda: train(model, "x", samples=0))
    assert_refused("nowhere", lambda: muond.torch.load("nowhere"))


def main():
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1], name)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        if muond.torch.rank() == 0:  # the only one that reads it
            Path("c.json").write_text(json.dumps(CONFIG))
        try:
            globals()[name]()
            sys.stderr.write(f"passed {name}\n")
        except Exception:
            sys.stderr.write(f"{traceback.format_exc()}failed {name}\n")


main()
