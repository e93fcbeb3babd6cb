"""The metrics whose facts are in their labels, from which routers learn a server's cache size and its adapters."""

import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from continuo.configs.limits import BLOCK_SIZE
from continuo.engine.client.client import EngineClient

if TYPE_CHECKING:
    from prometheus_client import Metric


def info_metrics(prefix: str, clients: Mapping[str, EngineClient]) -> Iterator["Metric"]:
    """Yields them for these engines, which have loaded, by model name."""
    from prometheus_client.core import GaugeMetricFamily

    caches = GaugeMetricFamily(f"{prefix}:cache_config_info", "The KV cache's settings, in labels. It is always 1.")
    adapters = GaugeMetricFamily(f"{prefix}:lora_requests_info", "The adapters in use, in labels, at this Unix time.")
    for model, client in clients.items():
        caches.add_sample(caches.name, {"model_name": model, **_cache_labels(client)}, 1)
        if client.adapters:
            adapters.add_sample(adapters.name, {"model_name": model, **_adapter_labels(client)}, time.time())
    yield caches
    yield adapters


def _cache_labels(client: EngineClient) -> dict[str, str]:
    return {
        "block_size": str(BLOCK_SIZE),
        "num_gpu_blocks": str(client.num_kv_blocks),  # vLLM's name, on any device
        "cache_dtype": "auto",
        "enable_prefix_caching": str(client.settings.enable_prefix_caching),
        "gpu_memory_utilization": str(client.settings.gpu_memory_utilization),
    }


def _adapter_labels(client: EngineClient) -> dict[str, str]:
    ids = client.adapters.copy()
    running, waiting = client.metrics.adapters_in_use()
    return {
        "max_lora": str(len(ids)),  # all that are loaded can share a batch
        "running_lora_adapters": ",".join(name for name in ids if ids[name] in running),
        "waiting_lora_adapters": ",".join(name for name in ids if ids[name] in waiting),
    }
