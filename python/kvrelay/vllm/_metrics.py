"""Passes kvrelay's metrics to vLLM's log and to its Prometheus endpoint."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import prometheus_client

from kvrelay._metrics import export
from kvrelay.vllm._internals.connector import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)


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
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._classes = {
            "counter": metric_types[prometheus_client.Counter],
            "gauge": metric_types[prometheus_client.Gauge],
            "histogram": metric_types[prometheus_client.Histogram],
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = zip(self._labelnames, self.per_engine_labelvalues[engine_idx], strict=True)
        export(transfer_stats_data.get("samples", ()), self._classes, dict(labels))
