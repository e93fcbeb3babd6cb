"""Measures what a JSON schema costs in batch throughput: python benchmarks/grammar.py

Each round runs 32 chats, 16 at a time, over ten varied schemas. The same prompts also run with no schema, held to the
same output lengths. Where each schema is new, compiling it counts.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from servers import MODEL

from continuo import Engine

sys.path.append(str(Path(__file__).parents[1] / "testing"))
from support.schemas import SCHEMAS

REQUESTS = 32
AT_ONCE = 16
MOST_TOKENS = 128
TARGET = 0.10
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
CHATS = [[{"role": "user", "content": f"Make up record {index}, in JSON."}] for index in range(REQUESTS)]


def timed(engine, params):
    began = time.perf_counter()
    results = engine.chat(CHATS, [SAMPLING | options for options in params], use_tqdm=False)
    return time.perf_counter() - began, [len(result.token_ids) for result in results]


def one_round(engine, seed, all_new):
    """Returns the seconds without schemas, seconds with them, and the tokens that each made."""
    schemas = [SCHEMAS[index % len(SCHEMAS)] for index in range(REQUESTS)]
    if all_new:
        schemas = [schema | {"title": f"{seed} {index}"} for index, schema in enumerate(schemas)]
    guided = [{"guided_json": schema, "max_tokens": MOST_TOKENS, "seed": seed + i} for i, schema in enumerate(schemas)]
    slow, lengths = timed(engine, guided)
    fast, same = timed(engine, [{"max_tokens": length, "ignore_eos": True} for length in lengths])
    assert same == lengths
    return fast, slow, sum(lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    costs = []
    print("| Weights | Schemas | Plain, tokens/s | With a schema | Cost, median | Least | Most |\n" + "|---" * 7 + "|")
    for quantization in (None, "int8"):
        with Engine(args.model, quantization=quantization, max_num_seqs=AT_ONCE, log_level="error") as engine:
            one_round(engine, 0, all_new=False)
            for all_new in (True, False):
                rounds = [one_round(engine, REQUESTS * (turn + 1), all_new) for turn in range(args.rounds)]
                fast, slow, tokens = map(sum, zip(*rounds, strict=True))
                each = [1 - plain / guided for plain, guided, _ in rounds]
                costs.append(statistics.median(each))
                cells = [quantization or "16-bit", "each one new" if all_new else "seen before"]
                cells += [f"{tokens / fast:.0f}", f"{tokens / slow:.0f}"]
                print("|", " | ".join(cells + [f"{cost:.1%}" for cost in (costs[-1], min(each), max(each))]), "|")
    return 1 if max(costs) > TARGET else 0


if __name__ == "__main__":
    sys.exit(main())
