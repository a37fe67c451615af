"""Foreign arrays on their way in and out. Neither direction copies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.runtime import dlpack
from fuser.runtime.arrays import DESCRIBERS, describe_capsule, dlpack_device, library_of
from fuser.runtime.libraries.own import GpuArray


def host_view(value: Any) -> Any:
    """A foreign array in host memory as a NumPy array, and any other value as it is."""
    if library_of(value) != "foreign" or not hasattr(value, "__dlpack__"):
        return value
    if dlpack_device(value) != "cpu":
        return value
    capsule = dlpack.request(value, None)
    return describe_capsule(capsule).as_numpy(capsule)


def like(result: Any, example: Any) -> Any:
    """A finished result, as an array of the foreign library of `example`.

    It stays as it is if that library has no `from_dlpack`, or refuses its type or strides.
    """
    if library_of(example) != "foreign" or not hasattr(example, "__array_namespace__"):
        return result
    convert = getattr(example.__array_namespace__(), "from_dlpack", None)
    if convert is None or not isinstance(result, np.ndarray | GpuArray):
        return result
    try:
        return convert(_HostExport(result) if isinstance(result, np.ndarray) else result)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return result


@dataclass(frozen=True)
class _HostExport:
    """NumPy's own export refuses bfloat16 and the 8-bit floats."""

    array: np.ndarray[Any, Any]

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError("a result in host memory is only shared there")
        array = self.array.copy() if copy else self.array
        return dlpack.export(array, DESCRIBERS["numpy"](array).dtype, device, max_version)
