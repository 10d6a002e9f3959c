"""Passes the scheduler's metrics to `prometheus_client`."""

from collections.abc import Iterable, Mapping
from typing import Any

Sample = tuple[str, str, str, dict[str, str], list[float]]
"""A metric's name, kind, help, labels and values, as `src/recorder.rs` records them."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
# For each kind, its options and the method that takes a value.
_KINDS: dict[str, tuple[dict[str, Any], str]] = {
    "counter": ({}, "inc"),
    "gauge": ({"multiprocess_mode": "mostrecent"}, "set"),
    "histogram": ({"buckets": list(_SECONDS)}, "observe"),
}
# The metrics that are already registered. Prometheus refuses to register a name twice, and when
# vLLM makes new stat loggers it unregisters only its own metrics.
_families: dict[tuple[Any, str], Any] = {}


def export(
    samples: Iterable[Sample], classes: Mapping[str, Any], engine_labels: Mapping[str, object]
) -> None:
    """Registers each metric when its first sample arrives, since a plugin may add its own."""
    for name, kind, help_text, labels, values in samples:
        family, (options, update) = classes[kind], _KINDS[kind]
        if (family, name) not in _families:
            names = [*engine_labels, *labels]
            _families[family, name] = family(
                name=name, documentation=help_text, labelnames=names, **options
            )
        series = _families[family, name].labels(*engine_labels.values(), *labels.values())
        for value in values:
            getattr(series, update)(value)
