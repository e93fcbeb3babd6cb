"""Perplexity with 16-bit, int8 and int4 weights: python benchmarks/perplexity.py TEXT_FILE

The method is llama-perplexity's, so the two can be compared on one file: the text is cut into windows of 512
tokens, and the second half of each is scored.
"""

import argparse
import math

import numpy as np
from servers import MODEL

from continuo.configs.files import read_text
from continuo.configs.limits import blocks_for
from continuo.configs.settings import load_settings
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.worker.startup import start_worker
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.step import Admission, Step
from continuo.managers.vocabulary import build_tokenizer

WINDOW = 512


def window_loss(runner, ids):
    """Each token is an entry of its own, as drafts are, so that each gets its logits."""
    admission = Admission(0, np.array(ids, np.int32), WINDOW, 0, Sampling(seed=0, max_tokens=1))
    blocks = np.array([(0, block, block) for block in range(blocks_for(WINDOW))])
    positions = np.arange(WINDOW - 1)
    rows, scored = positions * 0, positions >= WINDOW // 2
    _, logits = runner.forward(Step((admission,), blocks, rows, rows, positions, rows + 1, scored))
    return -logits.float().log_softmax(1)[range(len(logits)), ids[WINDOW // 2 + 1 :]].mean().item()


def perplexity(text, windows, **values):
    sizes = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "max_model_len"], WINDOW)
    settings = load_settings(values | sizes | {"kv_cache_tokens": 16 * WINDOW})
    model, files = fetch(settings)
    ids = build_tokenizer(model.tokenizer).encode(text).ids
    if len(ids) < windows * WINDOW:
        raise SystemExit(f"the text has {len(ids)} tokens, and {windows} windows need {windows * WINDOW}")
    runner = start_worker(settings, files)._runner
    return math.exp(np.mean([window_loss(runner, ids[i * WINDOW : (i + 1) * WINDOW]) for i in range(windows)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    text, base = read_text(args.text_file), None
    for quantization in (None, "int8", "int4"):
        value = perplexity(text, args.windows, model=args.model, kernels=args.kernels, quantization=quantization)
        base = base or value
        print(f"{quantization or '16-bit':7}{value:8.3f}{value / base - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
