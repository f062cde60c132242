"""muond.torch trains a user's own module. The scripts are in pytorch/."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, ENDLESS, ENVIRONMENT, ROOT, TIMEOUT, assert_undisturbed, muonctl
from pretrained import needs_pytorch

pytestmark = needs_pytorch

SCRIPTS = Path(__file__).parent / "pytorch"
PYTHON = os.environ.get("MUOND_TORCH_PYTHON")
CHECKOUT = {
    "PYTHONPATH": str(ROOT / "clients/python"),
    "MUOND_LIBRARY": str(BIN.parent / "lib/libmuon.so.0"),
    "HF_HUB_OFFLINE": "1",
}
OWN_MODEL = {"model": None, "data": None, "train.threads": None}

# Each case of pytorch/cases.py, and what its log must say.
ON_ANY_RANKS = {
    "buffers_go_on_from_a_whole_step": ["warning: the buffer 1.running_mean changes in training"],
    "an_exception_keeps_the_last_whole_step": [
        "Traceback",
        "in loss",
        "the loss function failed: KeyError: 'no such sample'",
    ],
    "follows_plain_pytorch": ["group all (adamw): "],
    "stacks_are_separate_matrices": [],
    "verification_catches_a_stray_generator": ["a loss function that is not deterministic"],
    "half_precision": [],
    "ends_with_the_tail_average": [],
    "irregular_models": [],
}
ON_ONE_RANK = {
    "shares_memory": ["group muon (muon): 0.weight\n", "group adamw (adamw): 2.weight\n"],
    "roles": [],
    "assigned_buffers_survive_an_exception": [],
    "an_outer_autocast_sees_new_weights": [],
    "gives_back_what_it_took": [],
    "other_threads_are_other_bits": ["the build changes", "the bits will differ"],
    "freezing_can_change": [],
    "mistakes": [
        "the number of samples, from 23 to 22",
        "it holds another model",
        "must return the mean loss, and returned the shape [2, 4]",
        "its result has no gradient",
        "SystemExit",
        "the parameter weight was changed",
    ],
}
CASES = {1: ON_ANY_RANKS | ON_ONE_RANK, 2: ON_ANY_RANKS}


@pytest.fixture(scope="module")
def case_logs(tmp_path_factory):
    """Under mpirun each rank logs to a file, so that their lines do not mix."""
    logs = {}
    for ranks, cases in CASES.items():
        folder = tmp_path_factory.mktemp("cases")
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2"] * (ranks - 1)
        to_file = ["sh", "-c", 'exec "$@" 2> "log-${OMPI_COMM_WORLD_RANK:-0}"', "sh"]
        subprocess.run(
            [*launcher, *to_file, PYTHON, SCRIPTS / "cases.py", folder, *cases],
            env=os.environ | ENVIRONMENT | CHECKOUT | {"FAILING_RANK": str(ranks - 1)},
            cwd=folder,
            check=True,
            timeout=3 * TIMEOUT,
        )
        for rank in range(ranks):
            log = (folder / f"log-{rank}").read_text()
            for text, name in re.findall(r"(.*?^(?:passed|failed) (\w+)$)", log, re.S | re.M):
                logs.setdefault((ranks, name), []).append(text)
    return logs


@pytest.mark.parametrize(("ranks", "name"), [(r, name) for r in CASES for name in CASES[r]])
def test_case(case_logs, ranks, name):
    logs = case_logs[ranks, name]
    assert [log.endswith(f"passed {name}") for log in logs] == [True] * ranks, "\n".join(logs)
    for words in CASES[ranks][name]:
        assert words in "".join(logs)


def test_irregular_models_have_the_same_bits_on_any_ranks(case_logs):
    one, two = (re.findall("weights: .*", case_logs[n, "irregular_models"][0]) for n in CASES)
    assert len(one) == 2 and one == two


def script_run(new_run, keys, *words):
    run = new_run(OWN_MODEL | keys)
    run.command = ["env", *(f"{name}={value}" for name, value in CHECKOUT.items()), PYTHON, *words]
    return run


def test_routed_experts_keep_their_bits_across_pauses_kills_and_ranks(new_run):
    keys = ENDLESS | {"train.sum_group": 2, "train.eval_every": 3, "checkpoint.every_steps": 4}
    moved, steady = (script_run(new_run, keys, SCRIPTS / "routed.py") for _ in range(2))

    daemon = moved.start(ranks=2)
    daemon.wait_until(step=2)
    moved.ctl("pause")
    step = daemon.wait_until("paused")["step"]
    moved.edit({"train.zero_stage": 1}).ctl("reload")
    moved.ctl("resume")
    daemon.wait_until(step=step + 9)
    daemon.kill()

    daemon = moved.start(ranks=3)
    daemon.wait_until(step=daemon.wait_until()["step"] + 3)
    moved.ctl("stop")
    assert "the run continues on the same bits" in daemon.wait()

    log = moved.edit({"train.zero_stage": 2}).train("--until", len(moved.metrics()) + 3)
    assert "group muon (muon): stack, conv.weight, router.weight, experts.*.weight (3)" in log
    assert "warning" not in log
    assert_undisturbed(moved, steady)

    tensors = moved.checkpoint().tensors
    assert tensors["experts.0.weight.momentum"].any() or tensors["experts.1.weight.momentum"].any()
    assert not tensors["experts.2.weight.momentum"].any()
    assert "fixed.weight.momentum" not in tensors and "head.weight" not in tensors

    muonctl("verify", moved.dir)
    plan = json.loads(muonctl("--json", "inspect", moved.dir, "--config", moved.config_path).stdout)
    assert plan["restore"]["ok"] and plan["settings"]["data.val"]
    assert not [note for note in plan["restore"]["notes"] if "changes" in note["text"]]
    assert "muond.torch.load" in muonctl("export", moved.dir, moved.folder / "x", expect=1).stderr


def test_llama_follows_the_built_in_model(new_run):
    shape = {"model.hidden_size": 24, "model.num_attention_heads": 3, "model.head_dim": 8}
    built_in = new_run(shape | {"data.val": None})
    built_in.train("--until", 0)
    first = built_in.checkpoint().path.rename(built_in.folder / "first")
    built_in = new_run(shape | {"data.val": None})
    built_in.train()
    bound = script_run(new_run, {}, SCRIPTS / "llama.py", first, built_in.folder / "train.txt")
    bound.train()

    found, expected = ([line["loss"] for line in run.metrics()] for run in (bound, built_in))
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    for name in ("muon", "adamw", "no_decay"):
        members = (set(run.checkpoint().group(name)["params"]) for run in (bound, built_in))
        assert next(members) == next(members)
