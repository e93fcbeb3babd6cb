"""Reports the engines' metrics: to Prometheus, and as status lines in the log."""

import itertools
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastapi import Response

from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.http.info_metrics import info_metrics
from continuo.managers.metrics import (
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    STAGE_COUNTERS,
    STAGE_GAUGES,
    TOKEN_HISTOGRAMS,
    Metrics,
)

if TYPE_CHECKING:
    from prometheus_client import Metric

logger = logging.getLogger(__name__)


class PrometheusExporter:
    """A Prometheus collector. It imports prometheus-client at the first scrape, to keep start-up short."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._prefix = catalog.settings.metrics_prefix

    def response(self, accept: str) -> Response:
        from prometheus_client.exposition import choose_encoder

        encode, content_type = choose_encoder(accept)
        return Response(encode(self), headers={"Content-Type": content_type})

    def collect(self) -> Iterator["Metric"]:
        metrics_by_model = {name: engine.client.metrics for name, engine in self._catalog.engines.items()}
        yield from self._engine_values(metrics_by_model)
        yield from self._worker_values()
        yield self._finish_reasons(metrics_by_model)
        yield from self._histograms(metrics_by_model)
        loaded = {name: engine.client for name, engine in self._catalog.engines.items() if engine.client.is_loaded}
        yield from info_metrics(self._prefix, loaded)

    def _engine_values(self, metrics_by_model: dict[str, Metrics]) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        values_by_model = {model: metrics.values() for model, metrics in metrics_by_model.items()}
        for family_class, descriptions in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, description in descriptions.items():
                family = family_class(f"{self._prefix}:{name}", description, labels=["model_name"])
                for model, values in values_by_model.items():
                    family.add_metric([model], values[name])
                yield family

    def _worker_values(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        workers = [(model.name, worker) for model in self._catalog.models for worker in model.workers()]
        if not workers:
            return
        labels = ["model_name", "stage", "worker"]
        for family_class, descriptions in ((GaugeMetricFamily, STAGE_GAUGES), (CounterMetricFamily, STAGE_COUNTERS)):
            for name, description in descriptions.items():
                family = family_class(f"{self._prefix}:stage_{name}", description, labels=labels)
                for model, worker in workers:
                    family.add_metric([model, worker["stage"], worker["name"]], worker[name])
                yield family

    def _finish_reasons(self, metrics_by_model: dict[str, Metrics]) -> "Metric":
        from prometheus_client.core import CounterMetricFamily

        name = f"{self._prefix}:request_success_total"
        family = CounterMetricFamily(name, "Sequences that ended, by reason.", labels=["model_name", "finished_reason"])
        for model, metrics in metrics_by_model.items():
            for reason, count in metrics.finishes.items():
                family.add_metric([model, reason], count)
        return family

    def _histograms(self, metrics_by_model: dict[str, Metrics]) -> Iterator["Metric"]:
        from prometheus_client.core import HistogramMetricFamily

        for name, description in (HISTOGRAMS | TOKEN_HISTOGRAMS).items():
            family = HistogramMetricFamily(f"{self._prefix}:{name}", description, labels=["model_name"])
            for model, metrics in metrics_by_model.items():
                histogram = metrics.histograms[name]
                bounds = [*map(str, histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
                family.add_metric([model], buckets, histogram.total)
            yield family


class StatusLog:
    """Logs one line for each busy engine, every --log-stats-interval seconds."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._interval_s = catalog.settings.log_stats_interval
        self._last_values = self._read_values()
        self._last_at = time.monotonic()

    def tick(self) -> None:
        seconds = time.monotonic() - self._last_at
        if not self._interval_s or seconds < self._interval_s:
            return
        values_by_model = self._read_values()
        for model, values in values_by_model.items():
            label = f"{model}: " if self._catalog.hosting.is_listed else ""
            _log_status(label, values, self._last_values.get(model, {}), seconds)
        self._last_values = values_by_model
        self._last_at += seconds

    def _read_values(self) -> dict[str, dict[str, float]]:
        return {name: engine.metrics() for name, engine in self._catalog.engines.items()}


def _log_status(label: str, values: dict[str, float], last_values: dict[str, float], seconds: float) -> None:
    def increase(name: str) -> float:
        return values[name] - last_values.get(name, 0)

    prompt_tokens = increase("prompt_tokens_total")
    output_tokens = increase("generation_tokens_total")
    running, waiting, kv_usage = (values[name] for name in GAUGES)
    if not (prompt_tokens or output_tokens or running or waiting):
        return
    logger.info(
        "%s%.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV pool %.1f%% used, "
        "prefix hits %.0f%%, %d preempted",
        label,
        prompt_tokens / seconds,
        output_tokens / seconds,
        running,
        waiting,
        100 * kv_usage,
        100 * increase("prefix_cache_hits_total") / max(prompt_tokens, 1),
        increase("num_preemptions_total"),
    )
