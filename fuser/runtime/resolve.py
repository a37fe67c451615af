"""From the ways in which a caller may name a device to the Device itself."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from fuser.errors import DeviceError
from fuser.runtime.cpu import CpuDevice
from fuser.runtime.device import Device
from fuser.runtime.simulator import SimDevice

_DEVICES: dict[str, Device] = {"cpu": CpuDevice(), "cpu:0": CpuDevice(), "sim": SimDevice()}


def resolve_device(device: object, inputs: Sequence[object] = ()) -> Device:
    """`device` is a name, a torch.device, a GPU's number, a Device, or None to follow `inputs`."""
    torch = sys.modules.get("torch")
    if device is None:
        device = "cpu"
        if torch is not None:
            for value in inputs:
                if isinstance(value, torch.Tensor) and value.is_cuda:
                    device = value.device
    if not isinstance(device, str):
        if type(device) is int:
            device = f"cuda:{device}"
        elif torch is not None and isinstance(device, torch.device):
            device = str(device)
        elif isinstance(device, Device):
            return device
        else:
            raise TypeError(f"device must be a name, a torch.device or a Device, not {device!r}")
    if device in _DEVICES:
        return _DEVICES[device]
    if re.fullmatch(r"cuda(:\d+)?", device):
        raise DeviceError(
            f"fuser cannot launch on {device} yet: with host arrays, "
            'device="sim" runs the same CUDA kernels on a simulator'
        )
    raise DeviceError(f'there is no device {device!r}: use "cpu" or "sim"')
