"""The engine's meter as Prometheus metrics, and as a status line in the log."""

import itertools
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastapi import Response

from continuo.entrypoints.hosting.catalog import Catalog
from continuo.managers.metrics import BUCKET_BOUNDS, COUNTERS, GAUGES, HISTOGRAMS, STAGE_COUNTERS, STAGE_GAUGES, Metrics

if TYPE_CHECKING:
    from prometheus_client import Metric

logger = logging.getLogger(__name__)


class Exporter:
    """prometheus-client is imported at the first scrape, and not at start-up."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._prefix = catalog, catalog.settings.metrics_prefix

    def response(self, accept: str) -> Response:
        from prometheus_client.exposition import choose_encoder

        encode, content_type = choose_encoder(accept)
        return Response(encode(self), headers={"Content-Type": content_type})

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        meters = {name: engine.client.metrics for name, engine in self._catalog.engines.items()}
        values, labels = {name: meter.values() for name, meter in meters.items()}, ["model_name"]
        for kind, names in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, about in names.items():
                family = kind(f"{self._prefix}:{name}", about, labels=labels)
                for model, own in values.items():
                    family.add_metric([model], own[name])
                yield family
        workers = [(model.name, worker) for model in self._catalog.models for worker in model.workers()]
        for kind, names in ((GaugeMetricFamily, STAGE_GAUGES), (CounterMetricFamily, STAGE_COUNTERS)):
            for name, about in names.items() if workers else ():
                family = kind(f"{self._prefix}:stage_{name}", about, labels=[*labels, "stage", "worker"])
                for model, worker in workers:
                    family.add_metric([model, worker["stage"], worker["name"]], worker[name])
                yield family
        about = "Sequences that ended, by reason."
        endings = CounterMetricFamily(
            f"{self._prefix}:request_success_total", about, labels=[*labels, "finished_reason"]
        )
        for model, meter in meters.items():
            for reason, count in meter.endings.items():
                endings.add_metric([model, reason], count)
        yield endings
        bounds = [*map(str, BUCKET_BOUNDS), "+Inf"]
        for name, about in HISTOGRAMS.items():
            times = HistogramMetricFamily(f"{self._prefix}:{name}", about, labels=labels)
            for model, meter in meters.items():
                counts = itertools.accumulate(meter.histograms[name].counts)
                times.add_metric([model], list(zip(bounds, counts, strict=True)), meter.histograms[name].total)
            yield times


class StatusLine:
    def __init__(self, meter: Metrics, interval_s: float, label: str = "") -> None:
        self._meter, self._interval_s, self._label = meter, interval_s, label
        self._last, self._last_at = meter.values(), time.monotonic()

    def tick(self) -> None:
        """An idle server logs nothing."""
        seconds = time.monotonic() - self._last_at
        if not self._interval_s or seconds < self._interval_s:
            return
        now = self._meter.values()
        names = ("prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total", "num_preemptions_total")
        prompt, generated, hits, preemptions = (now[name] - self._last[name] for name in names)
        running, waiting, usage = (now[name] for name in GAUGES)
        self._last, self._last_at = now, self._last_at + seconds
        if prompt or generated or running or waiting:
            logger.info(
                "%s%.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV pool %.1f%% used, "
                "prefix hits %.0f%%, %d preempted",
                *(self._label, prompt / seconds, generated / seconds, running, waiting, 100 * usage),
                *(100 * hits / max(prompt, 1), preemptions),
            )
