"""The short runs whose digests pin the version of the arithmetic.

Between them they use every operation and feature that rounds. golden.json has their digests under
the name of each arithmetic. After raising the version, run this file to write them anew.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from harness import Run, make_text
from packs import make_conversations, marked, write_shard
from processors import is_native, train_on

DIGESTS = Path(__file__).with_suffix(".json")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SHORT = {"train.steps": 3, "train.batch_size": 3, "schedule.warmup_steps": 1}

# Every size is past one tile or block of the kernels, and is a multiple of none.
WIDE = {
    "model.vocab_size": 601,
    "model.hidden_size": 197,
    "model.intermediate_size": 541,
    "model.num_hidden_layers": 1,
    "model.num_attention_heads": 1,
    "model.head_dim": 134,
    "data.seq_len": 41,
    "train.steps": 2,
    "train.batch_size": 1,
    "train.micro_batch_size": 1,
    "train.eval_samples": 1,
    "optimizer.muon.ns_steps": 2,
}
LONG = {
    "model.model_type": "mistral",
    "model.sliding_window": 333,
    "model.layer_types": ["full_attention", "sliding_attention"],
    "model.num_attention_heads": 2,
    "model.head_dim": 64,
    "data.seq_len": 563,
    "data.val": None,
    "train.steps": 2,
    "train.batch_size": 1,
    "train.micro_batch_size": 1,
}
REFINED = {
    "model.model_type": "qwen2",
    "model.num_key_value_heads": 3,
    "model.rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "train.steps": 6,
    "train.z_loss": 0.01,
    "optimizer.qk_clip": 0.01,
    "optimizer.tail_average_steps": 3,
    "optimizer.muon.orthogonalize": "per_head",
    "optimizer.muon.normuon_beta": 0.9,
    "optimizer.muon.momentum_warmup_steps": 4,
    "optimizer.muon.cautious_decay": True,
    "optimizer.muon.ns_coefficients": "polar_express",
    "optimizer.adamw.cautious_decay": True,
    "schedule": {"kind": "cosine", "warmup_steps": 3, "warmup_kind": "log"},
}
GEMMA = {
    "model.model_type": "gemma3_text",
    "model.head_dim": 22,
    "model.sliding_window": 7,
    "model.sliding_window_pattern": 2,
    "model.rope_scaling": {"rope_type": "linear", "factor": 3.0},
    "optimizer.muon.nesterov": False,
    "optimizer.muon.adjust_lr": "match_rms_adamw",
}
LORA = {"model.model_type": "qwen3", "model.head_dim": 10, "lora": {"rank": 3, "alpha": 5}}
BF16, FP16 = {"train.dtype": "bf16"}, {"train.dtype": "fp16"}

CASES = {
    "plain": {"train.steps": 6, "train.batch_size": 11},
    "wide": WIDE,
    "long": LONG,
    "refined": REFINED,
    "gemma": GEMMA,
    "lora": LORA,
    "sum_groups": {
        "model.tie_word_embeddings": False,
        "model.attention_bias": True,
        "model.rope_scaling": YARN
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "train.batch_size": 11,
        "train.zero_stage": 1,
        "train.sum_group": 4,
        "train.grad_clip": 0.1,
        "optimizer.momentum_dtype": "bf16",
        "optimizer.muon.orthogonalize": "local",
        "optimizer.muon.blocks": 3,
        "optimizer.muon.ns_method": "standard",
        "optimizer.muon.adjust_lr": "spectral_unclamped",
        "schedule": {"kind": "wsd", "decay_steps": 2},
    },
    "documents": {
        "model.model_type": "smollm3",
        "model.no_rope_layers": [1, 0],
        "data.train": [
            {"files": ["documents.bin"], "weight": 0.7},
            {"files": ["train.txt"], "weight": 0.3},
        ],
        "data.seq_len": 150,
        "train.freeze": ["*.1.mlp.up_proj.*"],
        "optimizer.matrices": "adamw",
    },
    # Such weights saturate softmax and SiLU, whose results then are subnormal or zero.
    "saturated": {"model.initializer_range": 6.0},
    "subnormal": {"model.initializer_range": 1e-21, "model.tie_word_embeddings": False},
    "wide_bf16": WIDE | BF16,
    "long_bf16": LONG | BF16,
    "refined_bf16": REFINED | BF16,
    "gemma_bf16": GEMMA | BF16,
    "lora_bf16": LORA | BF16,
    "gemma_fp16": GEMMA | FP16 | {"loss_scale.initial_scale_power": 8},
    # The first steps overflow, and are skipped.
    "refined_fp16": REFINED
    | FP16
    | {
        "train.steps": 9,
        "optimizer.momentum_dtype": "fp16",
        "loss_scale": {"initial_scale_power": 19, "hysteresis": 1},
    },
}


def train(case, instruction_set, folder, *, emulated=False):
    """Return the name of the run's arithmetic, and the digest of its tensors and metrics."""
    text = make_text(20000, seed=1)
    (folder / "train.txt").write_text(text)
    (folder / "val.txt").write_text(make_text(400, seed=2))
    documents = make_conversations(text, longest=120)
    write_shard(folder / "documents.bin", [word for one in documents for word in marked(one)])
    run = Run(folder, f"{case}-{instruction_set}", SHORT).edit(CASES[case])
    try:
        train_on(instruction_set, run, emulated=emulated)
    finally:
        for daemon in run.daemons:
            daemon.kill()
    saved = run.checkpoint()
    assert saved.manifest["updates"] >= 2, "too few updates to pin anything"
    digest = hashlib.sha256(json.dumps(run.history()).encode())
    for _, tensor in sorted(saved.tensors.items()):
        digest.update(tensor.tobytes())
    return saved.manifest["arithmetic"], digest.hexdigest()[:16]


def check(case, instruction_set, folder, *, emulated=False):
    """Return the name of the run's arithmetic."""
    name, digest = train(case, instruction_set, folder, emulated=emulated)
    assert digest == json.loads(DIGESTS.read_text()).get(name, {}).get(case), (
        f"On {instruction_set}, {case} does not give the bits of the arithmetic '{name}'. If that "
        "is meant, raise MU_ARITHMETIC_VERSION in lib/restore/arithmetic.h, so that restores warn "
        "of it, and then run: /usr/bin/python3 tests/system/golden.py"
    )
    return name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--same-version", action="store_true", help="allow other digests for the same version"
    )
    options, before, after = parser.parse_args(), json.loads(DIGESTS.read_text()), {}
    for instruction_set in ("avx2", "generic", "avx512_bf16"):
        if not is_native(instruction_set):
            sys.exit(f"this needs a processor with {instruction_set}")
        for case in CASES:
            with tempfile.TemporaryDirectory() as folder:
                name, digest = train(case, instruction_set, Path(folder))
            if after.setdefault(name, {}).setdefault(case, digest) != digest:
                sys.exit(f"{case} has other bits on {instruction_set} than on avx2")
            if before.get(name, {}).get(case, digest) != digest and not options.same_version:
                sys.exit(f"{case} has other bits in {name}; raise MU_ARITHMETIC_VERSION first")
    DIGESTS.write_text(json.dumps(after, indent=1) + "\n")


if __name__ == "__main__":
    main()
