"""kvrelay's linker, in an SGLang whose `torch_native` backend reads windows from the right slots.

That backend is the only one for a CPU without compiled kernels.
"""

from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from kvrelay.sglang import Linker, _geometry

__all__ = ["Linker"]


def _with_window_slots(attend):
    def mended(self, query, output, keys, values, req_to_token, *rest, **options):
        if options["sliding_window_size"] is not None:
            slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, req_to_token.flatten())
            req_to_token = slots.view(req_to_token.shape)
        return attend(self, query, output, keys, values, req_to_token, *rest, **options)

    return mended


for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    setattr(TorchNativeAttnBackend, name, _with_window_slots(getattr(TorchNativeAttnBackend, name)))
_geometry.MISREADS_WINDOWS = ()
