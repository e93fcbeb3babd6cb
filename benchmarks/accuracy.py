"""Measures how far logprobs lie from those of --dtype float32: python benchmarks/accuracy.py TEXT_FILE

It scores the five likeliest tokens at each position of the text's start.
"""

import argparse
import statistics

from servers import MODEL

from continuo import Engine
from continuo.configs.files import read_text


def score(text, length, **settings):
    with Engine(**settings, log_level="error") as engine:
        ids = engine.tokenize(text[: 16 * length])[:length]
        (result,) = engine.generate([ids], {"prompt_logprobs": 5, "max_tokens": 0}, use_tqdm=False)
    return result.prompt_logprobs[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    text = read_text(args.text_file)
    exact, default = (
        score(text, args.tokens, model=args.model, kernels=args.kernels, dtype=dtype) for dtype in ("float32", "auto")
    )
    errors = [
        abs(wanted[token].logprob - found[token].logprob)
        for wanted, found in zip(exact, default, strict=True)
        for token in wanted.keys() & found.keys()
    ]
    print(f"mean error {statistics.mean(errors):.1e}, largest {max(errors):.1e}")


if __name__ == "__main__":
    main()
