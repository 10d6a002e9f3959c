"""Passes kvrelay's metrics to vLLM's log and to its Prometheus endpoint."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import prometheus_client

from kvrelay.vllm._internals.connector import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

Sample = tuple[str, str, str, dict[str, str], list[float]]
"""A metric's name, kind, help, labels and values."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

# The metrics that are already registered. Prometheus refuses to register a name twice, and when
# vLLM makes new stat loggers it unregisters only its own metrics.
_families: dict[tuple[Any, str], Any] = {}


@dataclass
class Stats(KVConnectorStats):
    """The samples that `src/recorder.rs` has recorded, in `data["samples"]`."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data.get("samples")

    def aggregate(self, other: "Stats") -> "Stats":
        self.data.setdefault("samples", []).extend(other.data.get("samples", ()))
        return self

    def reduce(self) -> dict[str, int | float]:
        rises: Counter[str] = Counter()
        for name, kind, _, labels, values in self.data.get("samples", ()):
            if kind == "counter":
                short = name.removeprefix("kvrelay_").removesuffix("_total")
                rises[".".join([short, *labels.values()])] += int(values[0])
        return dict(+rises)


class PromMetrics(KVConnectorPromMetrics):
    """Registers each metric when its first sample arrives, since a plugin may add its own."""

    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._kinds: dict[str, tuple[Any, dict[str, Any], str]] = {
            "counter": (metric_types[prometheus_client.Counter], {}, "inc"),
            "gauge": (
                metric_types[prometheus_client.Gauge],
                {"multiprocess_mode": "mostrecent"},
                "set",
            ),
            "histogram": (
                metric_types[prometheus_client.Histogram],
                {"buckets": list(_SECONDS)},
                "observe",
            ),
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, kind, help_text, labels, values in transfer_stats_data.get("samples", ()):
            family, options, update = self._kinds[kind]
            if (family, name) not in _families:
                names = [*self._labelnames, *labels]
                _families[family, name] = family(
                    name=name, documentation=help_text, labelnames=names, **options
                )
            engine = self.per_engine_labelvalues[engine_idx]
            series = _families[family, name].labels(*engine, *labels.values())
            for value in values:
                getattr(series, update)(value)
