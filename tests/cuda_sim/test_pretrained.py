"""Each family loads into GPU memory, and trains as it does in transformers."""

import json

import pytest
from pretrained import FAMILIES, MODELS, tune


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pretrained_model_has_the_losses_of_transformers(new_run, family):
    run = tune(new_run, family, {"device": "cuda"})
    run.train("--until", 2, env={"NVIDIA_TF32_OVERRIDE": "0"})
    expected = json.loads((MODELS / "losses.json").read_text())[family]["loss"][:2]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, abs=1e-4)
