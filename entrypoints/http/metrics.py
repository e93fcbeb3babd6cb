"""The engine's meter as Prometheus metrics, and as a status line in the log."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fastapi import Response

from continuo.managers.meter import BUCKET_BOUNDS, COUNTERS, GAUGES, HISTOGRAMS, STAGE_COUNTERS, STAGE_GAUGES, Meter

if TYPE_CHECKING:
    from prometheus_client import Metric

logger = logging.getLogger(__name__)


class Exporter:
    """prometheus-client is imported at the first scrape, and not at start-up."""

    def __init__(self, meter: Meter, workers: Callable[[], list[dict[str, Any]]], prefix: str, model_name: str) -> None:
        self._meter, self._workers, self._prefix, self._model_name = meter, workers, prefix, model_name

    def response(self, accept: str) -> Response:
        from prometheus_client.exposition import choose_encoder

        encode, content_type = choose_encoder(accept)
        return Response(encode(self), headers={"Content-Type": content_type})

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        values, labels, own = self._meter.values(), ["model_name"], [self._model_name]
        for kind, names in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, about in names.items():
                family = kind(f"{self._prefix}:{name}", about, labels=labels)
                family.add_metric(own, values[name])
                yield family
        workers = self._workers()
        for kind, names in ((GaugeMetricFamily, STAGE_GAUGES), (CounterMetricFamily, STAGE_COUNTERS)):
            for name, about in names.items() if workers else ():
                family = kind(f"{self._prefix}:stage_{name}", about, labels=[*labels, "stage", "worker"])
                for worker in workers:
                    family.add_metric([*own, worker["stage"], worker["name"]], worker[name])
                yield family
        about = "Sequences that ended, by reason."
        endings = CounterMetricFamily(
            f"{self._prefix}:request_success_total", about, labels=[*labels, "finished_reason"]
        )
        for reason, count in self._meter.endings.items():
            endings.add_metric([*own, reason], count)
        yield endings
        bounds = [*map(str, BUCKET_BOUNDS), "+Inf"]
        for name, histogram in self._meter.histograms.items():
            times = HistogramMetricFamily(f"{self._prefix}:{name}", HISTOGRAMS[name], labels=labels)
            times.add_metric(
                own, list(zip(bounds, itertools.accumulate(histogram.counts), strict=True)), histogram.total
            )
            yield times


class StatusLine:
    def __init__(self, meter: Meter, interval_s: float) -> None:
        self._meter, self._interval_s = meter, interval_s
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
                "%.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV pool %.1f%% used, "
                "prefix hits %.0f%%, %d preempted",
                *(prompt / seconds, generated / seconds, running, waiting, 100 * usage),
                *(100 * hits / max(prompt, 1), preemptions),
            )
