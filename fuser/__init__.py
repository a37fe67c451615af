"""A fusion compiler for memory-bound tensor programs, on CUDA and CPU.

Under `jit`, PyTorch's functions are here by their own names: `fuser.cat`, `fuser.silu` and so on.
Names load on first use, so that importing one layer, such as `fuser.sim`, loads no other.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fuser.errors import FuserError

if TYPE_CHECKING:
    from fuser.frontend import FusionDefinition, compute_tensor_descriptor, jit
    from fuser.pipeline import cache_info
    from fuser.symbolic import DataType

__all__ = [
    "DataType",
    "FuserError",
    "FusionDefinition",
    "cache_info",
    "compute_tensor_descriptor",
    "jit",
]

_HOMES = {
    "DataType": "fuser.symbolic",
    "FusionDefinition": "fuser.frontend",
    "cache_info": "fuser.pipeline",
    "compute_tensor_descriptor": "fuser.frontend",
    "jit": "fuser.frontend",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    # `from fuser import ops` asks here first, and must be left to import the submodule.
    if name.isidentifier() and not name.startswith("_") and find_spec(f"fuser.{name}") is None:
        proxies = import_module("fuser.frontend.proxies")
        if name in proxies.FUNCTIONS:
            return globals().setdefault(name, partial(proxies.call, name))
    raise AttributeError(f"module 'fuser' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_HOMES, *import_module("fuser.frontend.translation").FUNCTIONS]
