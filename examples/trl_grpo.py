"""Runs TRL's GRPO, with Continuo making the rollouts and taking the weights after each step.

    pip install trl
    python examples/trl_grpo.py

It teaches SmolLM2 to answer in about 30 characters. docs/rl.md walks through it.
"""

import argparse
import random
import tempfile

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from continuo import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["rain", "the moon", "bread", "a violin", "bees", "a river", "chess", "a volcano", "tea", "a bridge", "sleep"]
WANTED_CHARACTERS = 30
MOST_TOKENS = 16
PROMPTS = 2  # in a step
ROLLOUTS = 8  # for each prompt


class Rollouts:
    """A `rollout_func`. TRL has already repeated each prompt `num_generations` times, so each gets one completion."""

    def __init__(self, engine, seed):
        self.engine = engine
        self.seeds = random.Random(seed)

    def __call__(self, prompts, trainer):
        config = trainer.args
        params = {
            "max_tokens": config.max_completion_length,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k or 0,
            "min_p": config.min_p or 0,
            "repetition_penalty": config.repetition_penalty,
            "logprobs": 0,
        }
        # With one seed for all, a prompt's copies would get the same completion.
        seeded = [params | {"seed": self.seeds.getrandbits(63)} for _ in prompts]
        results = self.engine.chat(prompts, seeded, use_tqdm=False)
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [result.token_ids for result in results],
            "logprobs": [
                [step[token_id].logprob for token_id, step in zip(result.token_ids, result.logprobs, strict=True)]
                for result in results
            ],
        }


class SendWeights(TrainerCallback):
    """Gives the engine the trainer's weights, under the number of the step that made them."""

    def __init__(self, engine):
        self.engine = engine

    def on_step_end(self, args, state, control, model, **kwargs):
        self.engine.update_weights(model.named_parameters(), weight_version=state.global_step)

    on_train_begin = on_step_end  # a resumed run does not begin with the checkpoint that the engine loaded


def brevity(completions, **kwargs):
    """Gives each answer minus its distance from the wanted length, in characters."""
    return [-abs(len(completion[0]["content"]) - WANTED_CHARACTERS) for completion in completions]


def new_trainer(engine, output_dir, steps, seed):
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Describe {topic}."}]
        for topic in TOPICS
    ]
    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        seed=seed,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        num_generations=ROLLOUTS,
        per_device_train_batch_size=PROMPTS * ROLLOUTS,
        max_completion_length=MOST_TOKENS,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    return GRPOTrainer(
        model=MODEL,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": chats}),
        reward_funcs=brevity,
        rollout_func=Rollouts(engine, seed),
        callbacks=[SendWeights(engine)],
    )


def new_engine():
    return Engine(MODEL, dtype="float32", max_model_len=128, kv_cache_tokens=4096)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with new_engine() as engine, tempfile.TemporaryDirectory() as output_dir:
        trainer = new_trainer(engine, output_dir, args.steps, args.seed)
        trainer.train()
    rewards = [f"{entry['reward']:.1f}" for entry in trainer.state.log_history if "reward" in entry]
    print("mean reward by step:", *rewards)


if __name__ == "__main__":
    main()
