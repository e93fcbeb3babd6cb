"""Counts two replicas' cache hits against round-robin's, with more system prompts than one cache holds.

Round-robin is two engines of their own, which get the same requests in turn.
"""

import argparse
import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from servers import MODEL

from continuo import Engine

SYSTEM_PROMPTS = 8
SYSTEM_TOKENS = 256
TARGET = 1.5


def hits(engines, prompts, clients):
    def ask(index):
        return engines[index % len(engines)].generate(prompts[index], {"max_tokens": 8})[0].num_cached_tokens

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, range(len(prompts))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=160)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--kv-cache-tokens", type=int, default=1408, help="each replica's; all the prompts take 2,048")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    systems = [rng.choices(range(100, 400), k=SYSTEM_TOKENS) for _ in range(SYSTEM_PROMPTS)]
    prompts = [rng.choice(systems) + rng.choices(range(100, 400), k=20) for _ in range(args.requests)]
    settings = {"kv_cache_tokens": args.kv_cache_tokens, "quantization": "int8", "threads": 1, "log_level": "error"}
    found = []
    for name, sizes in (("round-robin", [1, 1]), ("by prefix", [2])):
        with contextlib.ExitStack() as stack:
            engines = [stack.enter_context(Engine(args.model, data_parallel_size=size, **settings)) for size in sizes]
            found.append(hits(engines, prompts, args.clients))
        share = found[-1] / SYSTEM_TOKENS / len(prompts)
        print(f"{name}: {found[-1]:,} tokens from the cache, {share:.0%} of the system prompts'")
    print(f"{found[1] / found[0]:.2f} times round-robin's (at least {TARGET})")
    return 1 if found[1] < TARGET * found[0] else 0


if __name__ == "__main__":
    sys.exit(main())
