"""kvrelay for any inference engine in Python: describe a `Cache`, and drive a `Replica`."""

from kvrelay.engine._cache import Cache, Group, Identity, Layer, Part
from kvrelay.engine._replica import Hit, Prompt, Replica

__all__ = ["Cache", "Group", "Hit", "Identity", "Layer", "Part", "Prompt", "Replica"]
