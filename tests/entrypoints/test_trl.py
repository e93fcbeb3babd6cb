"""The example that trains with TRL's GRPO."""

import runpy
from pathlib import Path

import pytest
import torch

from support.engines import load_oracle

EXAMPLE = Path(__file__).parents[2] / "examples/trl_grpo.py"
STEPS = 3


@torch.no_grad()
def largest_gap(model, rollouts):
    """Returns how far the logprobs that TRL was given are from this model's."""
    gaps = []
    for prompt, completion, given in zip(*rollouts.values(), strict=True):
        ids = torch.tensor([prompt + completion[:-1]], device=model.device)
        logprobs = model(ids, logits_to_keep=len(completion)).logits[0].log_softmax(1).cpu()
        gaps.append((logprobs[range(len(completion)), completion] - torch.tensor(given)).abs().max().item())
    return max(gaps)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_engine_follows_grpos_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    pytest.importorskip("trl")
    example = runpy.run_path(str(EXAMPLE))
    untrained = load_oracle(example["MODEL"])
    seen = []

    with example["new_engine"]() as engine:
        trainer = example["new_trainer"](engine, str(tmp_path), STEPS, seed=0)
        roll_out = trainer.rollout_func

        def watched(prompts, trainer):
            rollouts = roll_out(prompts, trainer)
            assert len(prompts) == example["PROMPTS"] * example["ROLLOUTS"]
            assert len(set(map(tuple, rollouts["completion_ids"]))) > example["PROMPTS"]
            seen.append((engine.weight_version, largest_gap(trainer.model, rollouts), largest_gap(untrained, rollouts)))
            return rollouts

        trainer.rollout_func = watched
        trainer.train()
        assert engine.weight_version == STEPS

    versions, from_trainer, from_untrained = zip(*seen, strict=True)
    assert versions == tuple(range(STEPS))
    assert max(from_trainer) < 1e-3, seen
    assert min(from_untrained[1:]) > 0.1, seen
