"""Measures perplexity as stored, with int8 and int4 weights, and with the 8-bit cache:

    python benchmarks/perplexity.py TEXT_FILE

The method is llama-perplexity's, so the two can be compared on one file: the text is cut into windows of 512
tokens, and the second half of each is scored.
"""

import argparse
import math

from servers import MODEL

from continuo import Engine
from continuo.configs.files import read_text

WINDOW = 512
VARIANTS = {
    "stored": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8-cache": {"kv_cache_dtype": "int8"},
}


def perplexity(text, windows, **settings):
    with Engine(**settings, log_level="error") as engine:
        ids = engine.tokenize(text[: 16 * windows * WINDOW])  # enough, and within the limit on tokenising
        if len(ids) < windows * WINDOW:
            raise SystemExit(f"the text has {len(ids)} tokens, and {windows} windows need {windows * WINDOW}")
        prompts = [ids[index * WINDOW : (index + 1) * WINDOW] for index in range(windows)]
        results = engine.generate(prompts, {"prompt_logprobs": 0, "max_tokens": 0}, use_tqdm=False)
    scored = range(WINDOW // 2 + 1, WINDOW)
    logprobs = [result.prompt_logprobs[at][result.prompt_token_ids[at]].logprob for result in results for at in scored]
    return math.exp(-sum(logprobs) / len(logprobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    text = read_text(args.text_file)
    base = None
    for name in args.variants:
        value = perplexity(text, args.windows, model=args.model, kernels=args.kernels, **VARIANTS[name])
        base = base or value
        print(f"{name:11}{value:8.3f}{value / base - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
