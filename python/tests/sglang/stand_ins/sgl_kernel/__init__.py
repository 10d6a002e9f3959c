"""SGLang's compiled kernels cannot be had for a CPU. Each name imports, and raises if called."""

import sys
from importlib.machinery import ModuleSpec


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel's {name} needs a GPU")

    return kernel


class _Submodules:
    def find_spec(self, name, *_):
        # SGLang reads values from `scalar_type` as it is imported, and has a fallback for it.
        is_ours = name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
