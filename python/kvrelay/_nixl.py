"""Finds the library of an installed NIXL wheel."""

import importlib.util
from pathlib import Path

import torch


def find_nixl() -> str | None:
    """The path of the library in an installed NIXL wheel, preferring torch's CUDA version."""
    ours = (torch.version.cuda or "").partition(".")[0]
    for cuda in sorted(("13", "12"), key=lambda version: version != ours):
        package = importlib.util.find_spec(f"nixl_cu{cuda}")
        if package is not None and package.origin is not None:
            site = Path(package.origin).parent.parent
            library = site / f".nixl_cu{cuda}.mesonpy.libs" / "libnixl_capi.so"
            if library.is_file():
                return str(library)
    return None
