"""The CUDA worker on meta tensors, which have shapes and no data, so anything that reads a value fails."""

import msgspec
import torch

from continuo.engine.models.loader import LoadContext, Weights
from continuo.engine.weights.load import LoadedModel, build_family
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.runner import ModelRunner, new_kv_pool
from continuo.kernels.cuda.ops import TritonOps
from continuo.managers.messages import Choice, Request, Sampling, Submit
from continuo.managers.scheduler.scheduler import Scheduler
from support.fake_runner import plain_worker

META = torch.device("meta")


class MetaWeights(Weights):
    def __contains__(self, name):
        return not name.endswith("lm_head.weight")

    def read(self, name, *shape, rows=None):
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


def meta_worker(model_config, deterministic=False, capture=None, bits=None):
    ops = TritonOps(META, torch.bfloat16, 132, deterministic, capture)
    model_config = msgspec.structs.replace(model_config, num_layers=2)
    model = LoadedModel(build_family(LoadContext(ops, MetaWeights(), bits), model_config))
    capacity = Capacity(num_blocks=30_000, max_model_len=4096, max_tokens=8192, num_rows=256)
    runner = ModelRunner(model, capacity, new_kv_pool(model.model, capacity.num_blocks))
    return plain_worker(Scheduler(30_000, 256, 8192), runner, overlap=True)


def submit(worker, sequence_ids, **params):
    sampling = Sampling(seed=0, max_tokens=100, **params)
    worker.handle(
        Submit([Request(prompt_token_ids=[i] * 14, choices=[Choice(i)], sampling=sampling) for i in sequence_ids])
    )
