"""Teaches SmolLM2 to answer in a few words and then stop: roll out, train, update, and again.

    python examples/policy_gradient.py

The method is REINFORCE, with the mean reward of a prompt's rollouts as the baseline. docs/rl.md walks through it.
"""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM

from continuo import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["rain", "the moon", "bread", "a violin", "bees", "a river", "chess", "a volcano", "tea", "a bridge", "sleep"]
WANTED_TOKENS = 8
MOST_TOKENS = 24
PROMPTS = 2  # in a round
ROLLOUTS = 8  # for each prompt


def reward(output):
    """Returns 1 for an answer that ends by itself at the wanted length, and less the further it is from that."""
    return max(0.0, 1 - abs(len(output.token_ids) - WANTED_TOKENS) / (MOST_TOKENS - WANTED_TOKENS + 1))


def token_logprobs(model, result):
    """Returns the logprobs of the sampled tokens as [rollouts, tokens], with gradients, and a mask of the real ones."""
    prompt = result.prompt_token_ids
    longest = max(len(output.token_ids) for output in result.outputs)
    ids = torch.tensor(
        [prompt + output.token_ids + [0] * (longest - len(output.token_ids)) for output in result.outputs]
    )
    mask = torch.arange(longest) < torch.tensor([len(output.token_ids) for output in result.outputs])[:, None]
    logits = model(ids[:, :-1], logits_to_keep=longest).logits
    return logits.log_softmax(2).gather(2, ids[:, len(prompt) :, None])[:, :, 0], mask


def train(model, optimizer, results):
    """Takes one training step. Returns the largest gap between the engine's logprobs and the trainer's."""
    gap = 0.0
    for result in results:
        rewards = torch.tensor([reward(output) for output in result.outputs])
        logprobs, mask = token_logprobs(model, result)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-(advantages[:, None] * logprobs)[mask].sum() / (PROMPTS * ROLLOUTS)).backward()
        sampled = [
            step[i].logprob
            for output in result.outputs
            for i, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
        gap = max(gap, (logprobs[mask] - torch.tensor(sampled)).abs().max().item())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return gap


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    with Engine(MODEL, dtype="float32", max_model_len=128) as engine:
        for _ in range(args.rounds):
            chats = [
                [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Describe {topic}."}]
                for topic in rng.sample(TOPICS, PROMPTS)
            ]
            params = {"n": ROLLOUTS, "max_tokens": MOST_TOKENS, "logprobs": 0, "seed": rng.getrandbits(32)}
            results = engine.chat(chats, params, use_tqdm=False)
            engine.sleep()  # the trainer may need the memory
            gap = train(model, optimizer, results)
            engine.update_weights(model.named_parameters())
            engine.wake()
            mean = sum(reward(output) for result in results for output in result.outputs) / (PROMPTS * ROLLOUTS)
            version = results[0].weight_version
            sample = results[0].text
            print(f"version {version:2}  reward {mean:.2f}  logprob gap {gap:.0e}  {sample!r}", flush=True)


if __name__ == "__main__":
    main()
