"""kvrelay as SGLang's dynamic external linker. `docs/sglang.md` has the flags."""

from kvrelay.sglang import _probes

_probes.check()

from kvrelay.sglang._linker import Linker  # noqa: E402

__all__ = ["Linker"]
