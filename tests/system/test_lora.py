"""LoRA: against PEFT, across ranks, and what becomes of the base."""

import json
import shutil

import numpy as np
import pytest
from harness import ENDLESS, assert_same_run, muonctl, read_safetensors, wait_for
from pretrained import MODELS, folder_of, needs_pytorch, torch_python, tune

LORA = {"lora": {"rank": 3, "alpha": 7.5}}
Q_PROJ = "model.layers.1.self_attn.q_proj"


def export(run, name, *flags, expect=0):
    folder = run.folder / f"{run.dir.name} exports" / name
    done = muonctl("export", run.dir, folder, *flags, expect=expect)
    return done.stderr if expect else folder


def saved_step(run):
    return (run.ctl("status")["checkpoint"] or {"step": 0})["step"]


def change_one_weight(folder):
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@needs_pytorch
def test_training_and_both_exports_follow_peft(new_run):
    some = ["*.[qv]_proj.*", "*.0.mlp.up_proj.weight", "*.1.mlp.down*"]
    runs = [
        (tune(new_run, "llama", LORA | {"train.recompute": True}), 3),
        (tune(new_run, "qwen2", {"lora": {"rank": 2, "targets": some}}), 1),
        (tune(new_run, "qwen3", {"lora": {"rank": 20, "alpha": 8, "targets": "*.1.*"}}), 2),
        (tune(new_run, "gemma3_text", LORA | {"train.recompute": True}), 1),
    ]
    folders = []
    for run, ranks in runs:
        run.edit({"optimizer.muon": None}).train("--until", 0)
        folders.append(export(run, "first", "--adapter").parent)
        run.train(ranks=ranks)
        export(run, "last", "--adapter")
        export(run, "merged")
    torch_python(MODELS / "adapters.py", *folders)

    for (run, _), folder in zip(runs, folders, strict=True):
        peft = json.loads((folder / "peft.json").read_text())
        assert [line["loss"] for line in run.metrics()] == pytest.approx(peft["loss"], abs=1e-4)
        assert peft["adapter"] == pytest.approx(run.metrics()[-1]["val_loss"], abs=1e-4)
        assert peft["merged"] == pytest.approx(run.metrics()[-1]["val_loss"], abs=1e-4)
        # AdamW's first moment is a weighted sum of all the gradients so far.
        saved = run.checkpoint()
        assert sorted(saved.group("adamw")["params"]) == sorted(peft["exp_avg"])
        for name, expected in peft["exp_avg"].items():
            error = np.linalg.norm(saved.tensors[f"{name}.exp_avg"] - expected)
            assert error < 1e-3 * np.linalg.norm(expected), name


def test_a_run_that_is_killed_and_moved_ends_on_the_same_bits(new_run):
    keys = LORA | ENDLESS | {"checkpoint.every_steps": 3}
    run = tune(new_run, "qwen2", keys)
    step = 0
    for ranks in (2, 1, 3):
        daemon = run.start(ranks=ranks)
        daemon.wait_until("running", step=step + 1)
        wait_for(lambda step=step: saved_step(run) > step, "a save")
        daemon.kill()
        step = run.checkpoint().manifest["step"]
    end = max(step, len(run.metrics())) + 3
    assert "continues on the same bits" in run.train("--until", end, ranks=2)
    steady = tune(new_run, "qwen2", keys | {"checkpoint.every_steps": 0})
    steady.train("--until", end)
    assert_same_run(run, steady)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_stages_and_rank_counts(new_run, dtype):
    keys = LORA | {"train.dtype": dtype, "train.sum_group": 2, "train.steps": 8}
    keys |= {"train.freeze": "*.0.mlp.up_proj.lora_A.*", "train.verify_every": 3}
    keys |= {"loss_scale.initial_scale_power": 10}
    steady, moving = new_run(keys), new_run(keys)
    steady.train()
    for until, stage, ranks in [(2, 3, 2), (4, 1, 3), (6, 2, 5), (8, 3, 1)]:
        moving.edit({"train.zero_stage": stage, "train.recompute": ranks < 3})
        moving.edit({"train.recompute_mlp": ranks >= 3})
        moving.train("--until", until, ranks=ranks)
    assert_same_run(moving, steady)
    assert moving.checkpoint().tensors[f"{Q_PROJ}.lora_B.weight"].any()


def test_a_checkpoint_holds_only_the_adapters(new_run):
    run = tune(new_run, "qwen2", {"lora": {"rank": 3, "targets": f"{Q_PROJ}.*"}})
    assert "are trained" in run.train("--check")
    run.train()
    saved = run.checkpoint()
    states = ("", ".exp_avg", ".exp_avg_sq")
    assert set(saved.tensors) == {f"{Q_PROJ}.lora_{f}.weight{s}" for f in "AB" for s in states}
    assert saved.manifest["base_hash"] in muonctl("inspect", run.dir).stdout
    muonctl("verify", run.dir)
    muonctl("diff", run.dir, run.dir)

    merged = read_safetensors(export(run, "merged") / "model.safetensors")
    base = read_safetensors(folder_of(run) / "model.safetensors")
    a, b = (saved.tensors[f"{Q_PROJ}.lora_{factor}.weight"] for factor in "AB")
    assert (b @ a).any()
    assert merged.pop(f"{Q_PROJ}.weight") == pytest.approx(base.pop(f"{Q_PROJ}.weight") + b @ a)
    assert merged.keys() == base.keys()
    assert all(np.array_equal(merged[name], base[name]) for name in base)


def test_the_base_may_move_and_be_saved_anew(new_run):
    run, steady = tune(new_run, "qwen2", LORA), tune(new_run, "qwen2", LORA)
    steady.train()
    run.train("--until", 0)
    wider = export(run, "in fp32")
    run.train("--until", 2)
    shutil.rmtree(folder_of(run))
    assert "there is no folder" in run.train(expect=78)
    assert "--base" in export(run, "merged", expect=1)
    export(run, "without a base", "--adapter")
    adapter = export(run, "adapter", "--adapter", "--base", wider) / "adapter_config.json"
    assert json.loads(adapter.read_text())["base_model_name_or_path"] == str(wider)
    export(run, "merged", "--base", wider)
    assert run.edit({"model.from": str(wider)}).train("--sample", "The").startswith("The")
    run.train(ranks=2)
    assert_same_run(run, steady)


def test_a_changed_base_is_refused(new_run):
    run = tune(new_run, "qwen2", LORA)
    run.train("--until", 2)
    names = run.names()
    change_one_weight(folder_of(run))
    cause = f"trained on another base: its hash is {run.checkpoint().manifest['base_hash']}"
    assert cause in run.train(expect=65, ranks=2)
    assert cause in run.train("--check", "--ranks", 4, expect=65)
    assert cause in run.train("--sample", "The", expect=65)
    assert cause in export(run, "merged", expect=1)
    assert cause in export(run, "adapter", "--adapter", expect=1)
    assert cause in muonctl("inspect", run.dir, "--config", run.config_path, expect=1).stderr
    assert run.names() == names
    change_one_weight(folder_of(run))
    run.train("--check", "--ranks", 4)
    run.train()


def test_a_live_run_is_retuned_and_rewound(new_run):
    run, steady = new_run(LORA), new_run(LORA)
    steady.train()
    run.train("--until", 2)
    early = run.checkpoint().path
    run.train("--until", 4)
    daemon = run.start("--paused", ranks=2)
    daemon.wait_until("paused")
    run.ctl("set", "adamw.lr=1")
    assert run.checkpoint().manifest["base_hash"] == steady.checkpoint().manifest["base_hash"]
    run.ctl("resume", "--from", early)
    daemon.wait()
    assert_same_run(run, steady)


def test_eval_starts_from_the_base_and_follows_the_adapters(new_run):
    def evaluate(run):
        return json.loads(run.train("--eval").splitlines()[-1])["val_loss"]

    run = tune(new_run, "qwen3", LORA)
    before = evaluate(run)
    assert before == evaluate(tune(new_run, "qwen3"))
    run.train()
    assert before > evaluate(run) == run.metrics()[-1]["val_loss"]


def test_an_adapter_export_warns_of_end_tokens_that_the_base_lacks(new_run):
    run = tune(new_run, "qwen2", LORA)
    (folder_of(run) / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    run.train("--until", 0)
    saved = run.checkpoint()
    saved.manifest["data"]["end_tokens"] = [4, 5]
    saved.write_manifest()
    [warning] = run.ctl("export", run.dir, run.folder / "adapter", "--adapter")["warnings"]
    assert "the token 5" in warning


def test_a_sample_is_that_of_the_merged_model(new_run):
    run = new_run(LORA | {"optimizer.adamw.lr": 0.05})
    run.train()
    merged = new_run({"model": {"from": str(export(run, "merged"))}})
    merged.train("--until", 0)
    samples = [r.start("--sample", "the") for r in (run, merged)]
    assert [sample.process.wait() for sample in samples] == [0, 0]
    assert samples[0].log_path.read_bytes() == samples[1].log_path.read_bytes()


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (LORA, {"lora.rank": 4}, "are 3 and 7.5 there, and 4 and 7.5 in the config"),
        (LORA, {"lora.alpha": None}, "are 3 and 7.5 there, and 3 and 3 in the config"),
        (
            LORA,
            {"lora.targets": "*attn*"},
            "gate_proj.weight has an adapter only in the checkpoint",
        ),
        (LORA, {"lora": None}, "it holds only adapters, and the config sets no lora"),
        ({}, LORA, "it holds a whole model, and the config sets lora"),
    ],
)
def test_no_override_changes_the_adapters(new_run, before, after, words):
    run = new_run(before)
    run.train("--until", 1)
    log = run.edit(after | {"resume.override": ["lora"]}).train(expect=78)
    assert words in log and "muonctl export" in log


def test_other_words_for_the_same_adapters_are_fine(new_run):
    run = new_run({"lora": {"rank": 3}})
    run.train("--until", 1)
    run.edit({"lora.alpha": 3, "lora.targets": ["*attn*", "*mlp*"]})
    assert "continues on the same bits" in run.train()


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({}, "lora.rank is missing"),
        ({"alpha": 8}, "lora.rank is missing"),
        ({"rank": 0}, "lora.rank must be"),
        ({"rank": 2, "targets": []}, "lora.targets must be"),
        ({"rank": 2, "targets": ["*", "q_proj"]}, 'so try "*q_proj*"'),
        ({"rank": 2, "targets": "*embed*"}, "model.embed_tokens.weight cannot have an adapter"),
    ],
)
def test_a_bad_config_is_refused(new_run, lora, words):
    assert words in new_run({"lora": lora}).train(expect=78)


def test_an_adapter_export_is_refused_where_it_cannot_be_right(new_run):
    whole, stretched = new_run(), tune(new_run, "qwen2", LORA | {"model.rope_theta": 500})
    for run in (whole, stretched):
        run.train("--until", 0)
    assert "is for the checkpoint of a LoRA run" in export(whole, "a", "--adapter", expect=1)
    assert "changed model.rope_theta" in export(stretched, "a", "--adapter", expect=1)
