"""What sets the families apart: windows, RoPE's settings, and the keys that ask for them."""

import itertools
import json

import pytest
from harness import assert_same_run, read_safetensors
from pretrained import (
    FAMILIES,
    MODELS,
    edit_config,
    export,
    folder_of,
    needs_pytorch,
    torch_python,
    tune,
    tune_on_conversations,
)

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA_4 = {"rope_parameters": ..., "layer_types": ..., "sliding_window_pattern": 2}

# Changes to a family's config.json. Each gives another loss.
VARIANTS = [
    ("qwen2", {}),
    ("qwen2", WINDOWS | {"layer_types": ...}),
    ("qwen2", WINDOWS | {"layer_types": [SLIDING, FULL]}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen3", WINDOWS | {"layer_types": ..., "max_window_layers": 0}),
    (
        "qwen3",
        {
            "rope_parameters": ...,
            "rope_scaling": {"type": "yarn", "factor": 3.0},
            "max_position_embeddings": 200,
        },
    ),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 1}),
    ("mistral", {"layer_types": [FULL, SLIDING]}),
    ("smollm3", {"rope_parameters": ..., "layer_types": ..., "no_rope_layers": ...}),
    ("smollm3", {"use_sliding_window": False, "layer_types": ..., "no_rope_layers": [0, 1]}),
    ("gemma3_text", GEMMA_4 | {"query_pre_attn_scalar": ..., "tie_word_embeddings": ...}),
    (
        "gemma3_text",
        GEMMA_4 | {"rope_theta": 50.0, "rope_local_base_freq": 9.0, "rope_scaling": YARN},
    ),
    ("gemma3_text", {"layer_types": [FULL, FULL]}),
]


def first_loss(run):
    return json.loads(run.train("--eval").splitlines()[-1])["val_loss"]


@needs_pytorch
def test_each_form_of_a_key_is_read_and_exported_as_transformers_reads_it(new_run):
    expected = {}
    for index, (family, changes) in enumerate(VARIANTS):
        run = tune(new_run, family, {"train.steps": 1})
        edit_config(folder_of(run), **changes)
        expected[folder_of(run)] = first_loss(run)
        run.train()
        expected[export(run, name=f"exported {index}")] = run.metrics()[-1]["val_loss"]
    for family in FAMILIES:
        own = sorted(loss for folder, loss in expected.items() if folder.name.endswith(family))
        assert all(b - a > 3e-4 for a, b in itertools.pairwise(own)), (family, own)
    losses = map(float, torch_python(MODELS / "pytorch.py", "loss", *expected).stdout.split())
    assert dict(zip(expected, losses, strict=True)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_packs_train_as_their_conversations_do_one_at_a_time(new_run, family):
    run = tune_on_conversations(new_run, family, {"train.micro_batch_size": 3})
    run.train()
    expected = json.loads((MODELS / "losses.json").read_text())[family]["chat_loss"]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), [("mistral", "fp32"), ("smollm3", "fp16"), ("gemma3_text", "bf16")]
)
def test_a_family_has_the_same_bits_on_any_ranks(new_run, family, dtype):
    keys = {"train.dtype": dtype, "train.sum_group": 2, "loss_scale.initial_scale_power": 8}
    steady, moved = (tune_on_conversations(new_run, family, keys) for _ in range(2))
    steady.train()
    moved.edit({"train.zero_stage": 3, "train.recompute": True}).train("--until", 2, ranks=3)
    moved.edit(
        {"train.zero_stage": 1, "train.recompute": False, "train.recompute_mlp": True}
    ).train(ranks=2)
    assert_same_run(moved, steady)


def test_a_new_gemma_starts_with_gains_of_one(new_run):
    run = new_run({"model.model_type": "gemma3_text", "model.head_dim": 6})
    run.train("--until", 0)
    gains = [
        t
        for name, t in read_safetensors(export(run) / "model.safetensors").items()
        if "norm" in name
    ]
    assert len(gains) == 13
    assert not any(gain.any() for gain in gains)


def test_a_model_without_the_newer_keys_has_its_released_identity(new_run):
    run = tune(new_run, "qwen2")
    run.train("--until", 0)
    released = """model_type vocab_size hidden_size intermediate_size num_hidden_layers head_dim
        num_attention_heads num_key_value_heads rms_norm_eps initializer_range tie_word_embeddings
        attention_bias rope_theta rope_type factor low_freq_factor high_freq_factor
        original_max_position_embeddings"""
    assert set(run.checkpoint().manifest["model"]) == set(released.split())
    log = run.edit({f"model.{key}": value for key, value in WINDOWS.items()}).train(expect=78)
    assert "model.sliding_window is unset there and 5 in the config" in log
    assert "resume.override" not in log


@pytest.mark.parametrize(
    ("family", "beside", "in_folder"),
    [
        ("qwen2", WINDOWS, WINDOWS | {"layer_types": [FULL, SLIDING]}),
        ("smollm3", {"no_rope_layer_interval": 1}, {"no_rope_layers": [0, 0]}),
        ("llama", {"rope_scaling": YARN}, {"rope_parameters": YARN | {"rope_theta": 100}}),
        ("llama", {"rope_parameters": YARN}, {"rope_parameters": YARN | {"rope_theta": 100}}),
        ("qwen3", YARN, {"rope_parameters": YARN}),
        ("mistral", {"model_type": "llama", "sliding_window": None}, {"sliding_window": None}),
        (
            "gemma3_text",
            {"rope_scaling": YARN, "rope_local_base_freq": 7},
            {"rope_parameters": {FULL: YARN | {"rope_theta": 300}, SLIDING: {"rope_theta": 7}}},
        ),
    ],
)
def test_keys_beside_from_win_over_every_form_in_the_folder(new_run, family, beside, in_folder):
    run, edited = tune(new_run, family), tune(new_run, family)
    run.edit({"model": run.config["model"] | beside})
    before = first_loss(edited)
    edit_config(folder_of(edited), **in_folder)
    assert first_loss(run) == first_loss(edited) != before


@pytest.mark.parametrize(
    ("family", "beside", "words"),
    [
        ("smollm3", {"model_type": "llama"}, 'its weights are for "smollm3"'),
        ("mistral", {"model_type": "llama"}, 'its weights are for "mistral"'),
        ("llama", {"model_type": "smollm3"}, 'its weights are for "llama"'),
        ("llama", {"no_rope_layers": [1, 0]}, "does not implement for llama"),
        ("llama", {"layer_types": [FULL, SLIDING]}, "which llama does not have"),
        ("llama", {"use_sliding_window": True}, "which llama does not have"),
        ("qwen3", {"query_pre_attn_scalar": 4}, "does not implement for qwen3"),
        ("qwen3", {"layer_types": [FULL, SLIDING]}, "use_sliding_window is false"),
        ("qwen3", {"rope_type": "yarn"}, "needs a factor"),
        ("mistral", {"use_sliding_window": False}, "use_sliding_window is false"),
        ("mistral", {"attention_bias": True}, "does not implement for mistral"),
        ("mistral", {"layer_types": [SLIDING]}, "lists 1 layer, but"),
        ("mistral", {"layer_types": [FULL, "chunked_attention"]}, "model.layer_types must be"),
        ("smollm3", {"no_rope_layers": [1, 2]}, "model.no_rope_layers must be"),
        ("smollm3", {"sliding_windw": 3}, 'did you mean "sliding_window"'),
        ("gemma3_text", {"final_logit_softcapping": 30}, "does not implement"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "does not implement for gemma3_text"),
        ("gemma3_text", {"rope_parameters": {SLIDING: YARN}}, "only for full_attention"),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "model.truncate"),
    ],
)
def test_what_is_not_followed_is_refused(new_run, family, beside, words):
    run = tune(new_run, family, {f"model.{key}": value for key, value in beside.items()})
    assert words in run.train("--check", expect=78)


@pytest.mark.parametrize("name", ["rope", "model.rope_scaling"])
def test_a_run_goes_on_with_a_longer_context(new_run, name):
    keys = {"train.steps": 6, "data.seq_len": 16}
    longer = {"data.seq_len": 48, "model.rope_scaling": YARN, "model.rope_theta": 500}
    steady, moved = tune(new_run, "qwen3", keys), tune(new_run, "qwen3", keys)
    for run in (steady, moved):
        run.train("--until", 2)
        run.edit(longer | {"resume.override": ["seq_len", "rope_theta"]})
    assert 'add "rope" to resume.override' in steady.train(expect=78)
    for run in (steady, moved):
        run.edit({"resume.override": ["seq_len", name], "resume.data_position": "continue"})
    assert 'model.rope_type changes from "default" to "yarn"' in steady.train()
    moved.train("--until", 4, ranks=2)
    assert "rope_type changes" not in moved.edit({"resume.override": None}).train()
    assert_same_run(moved, steady)

    config = json.loads((export(steady) / "config.json").read_text())
    assert YARN.items() <= config["rope_scaling"].items()
    assert config["rope_theta"] == 500
    assert first_loss(tune(new_run, export(moved, name="moved"))) == moved.metrics()[-1]["val_loss"]


def test_a_run_may_keep_the_length_that_the_first_release_assumed(new_run):
    """That release took 8192 where transformers takes max_position_embeddings."""
    key = "model.original_max_position_embeddings"
    keys = {"model.rope_scaling": {"rope_type": "llama3", "factor": 8}, "train.steps": 2}
    run = new_run(keys | {"model.max_position_embeddings": 64, key: 8192})
    run.train("--until", 1)
    assert "to keep the checkpoint's, write those into model" in run.edit({key: None}).train(
        expect=78
    )
    assert "changes from" not in run.edit({key: 8192}).train()


def test_an_override_changes_no_other_key_of_the_model(new_run):
    run = tune(new_run, "mistral")
    run.train("--until", 1)
    run.edit({"model.sliding_window": 4, "resume.override": ["model"]})
    assert "holds another model" in run.train(expect=78)
    assert "is no key" in run.edit({"resume.override": ["sliding_window"]}).train(expect=78)
