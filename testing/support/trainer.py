"""A trainer's script, for torchrun. Each rank writes what it got, between collectives of its own."""

import json
import sys
from pathlib import Path

import psutil
import torch
from torch import distributed

from continuo import Engine

model = sys.argv[1]
folder = Path(sys.argv[2])
jobs = json.loads(sys.argv[3])
distributed.init_process_group("gloo")
with Engine(model, orchestrator="spmd", dtype="float32") as engine:
    stream = engine.stream([5, 6], {"max_tokens": 50, "ignore_eos": True})
    distributed.all_reduce(total := torch.ones(1))
    found = {"unseeded": [token for delta in stream for token in delta.token_ids], "ranks": int(total)}
    found["tokens"] = [result.token_ids for result in engine.generate(*jobs)]
    found["choice"] = engine.generate([5], {"guided_choice": ["fox", "dog"]})[0].text
    found["children"] = len(psutil.Process().children())
    (folder / f"{distributed.get_rank()}.json").write_text(json.dumps(found))
distributed.destroy_process_group()
