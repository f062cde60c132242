"""The Python package with the real muond: its client, and runs that come from PyTorch."""

import json
import sys

import numpy as np
import pytest
from harness import ENDLESS, ROOT, TIMEOUT, read_safetensors, wait_for
from pretrained import MODELS, needs_pytorch, torch_python, tune

sys.path.insert(0, str(ROOT / "clients/python"))
from muond import Client, Error, Refused
from muond.importer import STATES, Choices, import_run
from muond.torch_files import Tensor


def test_the_client_controls_a_run_and_receives_its_events(new_run):
    """The steps are long, so that a client which is held up does not fall behind by hundreds."""
    run = new_run(ENDLESS | {"train.batch_size": 1000})
    daemon = run.start("--paused")
    daemon.wait_until("paused")
    wait_for((run.dir / "status.json").exists, "the first record")
    with Client.for_run(run.dir, timeout=TIMEOUT) as client:
        events = client.events()
        with pytest.raises(Refused, match="kep"):
            client.call("checkpoint", kep=True)
        client.resume()
        heard = []
        for event in events:
            heard.append(event)
            if event["kind"] == "step" and event["step"] == 3:
                client.pause()
                saved = client.checkpoint()
                assert client.status()["step"] == saved["step"]
                client.stop(preempt=True)
    daemon.wait(75)
    assert np.all(np.diff([event["sequence"] for event in heard]) == 1)
    assert [e["step"] for e in heard if e["kind"] == "step"] == list(range(1, saved["step"] + 1))
    assert {"state", "save"} <= {event["kind"] for event in heard}


def as_pytorch(checkpoint, named=True, momentum_factor=1):
    """A checkpoint as the state dicts of a compiled model, Muon and AdamW."""

    def tensor(name, factor=1):
        return Tensor(checkpoint.tensors[name].shape, lambda: checkpoint.tensors[name] * factor)

    optimizers, order = [], [n for n in checkpoint.tensors if n.endswith((".weight", ".bias"))]
    for group in checkpoint.manifest["groups"]:
        factor = momentum_factor if group["optimizer"] == "muon" else 1
        states = {
            index: {"step": float(group["updates"])}
            | {
                key: tensor(f"{name}.{ours}", factor)
                for key, ours in STATES[group["optimizer"]].items()
            }
            for index, name in enumerate(group["params"])
        }
        options = group | {"params": list(states), "adjust_lr_fn": None}
        options |= {"lr": 1e-9, "initial_lr": group["lr"]}
        options |= {"param_names": group["params"]} if named else {}
        optimizers.append({"state": states, "param_groups": [options]})
    model = {f"_orig_mod.{name}": tensor(name) for name in order}
    model.setdefault("_orig_mod.lm_head.weight", tensor("model.embed_tokens.weight"))
    return {"model": model, "optimizers": optimizers}


@pytest.mark.parametrize(("named", "summed"), [(True, False), (False, True)])
def test_an_imported_run_continues_on_the_same_bits(new_run, tmp_path, named, summed):
    keys = {"optimizer.muon.momentum": 0.875}  # so that a sum is an average times 8, exactly
    whole = new_run(keys)
    whole.train("--until", 7)
    tree = as_pytorch(whole.checkpoint(), named, 8 if summed else 1)
    import_run(tree, tmp_path / "imported", Choices(11, summed_momentum=summed), print)
    whole.train()
    rest = new_run(keys | {"resume.from": "imported"})
    assert "unchecked" not in rest.train(ranks=2)
    assert rest.checkpoint().differing(whole.checkpoint()) == []
    assert rest.history() == whole.history()[7:]


def test_what_cannot_be_imported_is_named(new_run, tmp_path):
    run = new_run()
    run.train("--until", 1)

    def refused(change, words):
        tree = as_pytorch(run.checkpoint(), named=False)
        change(tree, *tree["optimizers"][:2])
        with pytest.raises(Error, match=words):
            import_run(tree, tmp_path / "imported", Choices(11), print)
        assert not list(tmp_path.glob("*imported*"))

    refused(lambda t, m, a: m["param_groups"][0]["params"].reverse(), "param_names")
    refused(lambda t, m, a: m["param_groups"][0].pop("nesterov"), "--muon nesterov=VALUE")
    refused(lambda t, m, a: m["state"].pop(3), "for each of its parameters")
    refused(lambda t, m, a: a["param_groups"][0].update(amsgrad=True), "amsgrad")
    refused(lambda t, m, a: a["param_groups"][0].update(decoupled_weight_decay=False), "coupled")
    refused(lambda t, m, a: t.update(ema=t["model"]), "--weights, from: 'model', 'ema'")
    refused(lambda t, m, a: t.pop("optimizers"), "use model.from")
    broken = Tensor((257, 18), lambda: np.full((257, 18), np.nan))
    refused(lambda t, m, a: a["state"][0].update(exp_avg=broken), "exp_avg has values that")


def test_an_untied_head_is_told_from_the_embedding_only_by_name(new_run, tmp_path):
    run = new_run({"model.tie_word_embeddings": False})
    run.train("--until", 1)
    saved = run.checkpoint()
    with pytest.raises(Error, match="param_names"):
        import_run(as_pytorch(saved, named=False), tmp_path / "imported", Choices(11), print)
    import_run(as_pytorch(saved), tmp_path / "imported", Choices(11), print)


@needs_pytorch
def test_a_run_of_pytorch_continues_as_it_does_there(new_run, tmp_path):
    def convert(name, **options):
        out = tmp_path / f"from {name}"
        command = ["-m", "muond", "import", tmp_path / name, "--batch-size", 4, "--out", out]
        return torch_python(*command, **options)

    torch_python(MODELS / "pytorch.py", "train", tmp_path)
    for name in ("named.pt", "numbered.pt", "distributed"):
        convert(name)
    assert len({path.read_bytes() for path in tmp_path.glob("from */manifest.json")}) == 1
    assert "could run code" in convert("code.pt", expect=1).stderr

    run = tune(new_run, "qwen2", {"train.steps": 20, "resume.from": "from distributed"})
    run.train(ranks=2)
    rounding = 2**-8
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, rel=rounding)
    for name, end in read_safetensors(tmp_path / "end/model.safetensors").items():
        error = np.linalg.norm(run.checkpoint().tensors[name] - end) / np.linalg.norm(end)
        assert error < rounding, name
