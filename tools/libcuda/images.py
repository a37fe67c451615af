"""From the image that a program loads to PTX that the simulator can run.

A cubin cannot be interpreted, so NVRTC's `nvrtcGetCUBIN` is wrapped to note the PTX that each
cubin came from. fuser's disk cache keeps the PTX beside each cubin, and that is noted too. Any
other cubin made in another process, or by nvcc, is refused.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from fuser.runtime.gpu.device import GpuDevice
from tools.libcuda.entry import Refusal, require
from tools.libcuda.machine import Machine


class Image(NamedTuple):
    ptx: str
    registers: dict[str, int]  # by kernel, if ptxas was asked to report them
    toolkit: int  # the major version of CUDA that made it; 0 for PTX


_images: dict[bytes, Image] = {}


def watch_nvrtc() -> None:
    get_cubin = nvrtc.nvrtcGetCUBIN

    def get_and_note(program: Any, buffer: Any) -> Any:
        result = get_cubin(program, buffer)
        if not result[0] and (cubin := bytes(buffer)):
            log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            used = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL)
            _images[cubin[: _elf_size(cubin)]] = Image(
                _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                {name: int(count) for name, count in used},
                nvrtc.nvrtcVersion()[1],
            )
        return result

    nvrtc.nvrtcGetCUBIN = get_and_note


def watch_disk_cache() -> None:
    load = GpuDevice.load

    def note_and_load(device: GpuDevice, kernel: Any, source: str, binary: Any = None) -> Any:
        if binary:
            image = Image(binary.ptx, {kernel.name: binary.registers}, nvrtc.nvrtcVersion()[1])
            _images[binary.cubin[: _elf_size(binary.cubin)]] = image
        return load(device, kernel, source, binary)

    GpuDevice.load = note_and_load


def find(address: int, machine: Machine) -> Image:
    """The cubin or PTX at `address`, if `machine` can run it."""
    is_cubin = ctypes.string_at(address, 4) == b"\x7fELF"
    if is_cubin:
        image = _images.get(ctypes.string_at(address, _elf_size(ctypes.string_at(address, 64))))
        require(image, "INVALID_IMAGE", "NVRTC did not make this cubin in this process")
    else:
        image = Image(ctypes.string_at(address).decode(errors="replace"), {}, 0)
    if not (target := re.search(r"^\s*\.target\s+sm_(\d+)(\d)", image.ptx, re.MULTILINE)):
        raise Refusal("INVALID_IMAGE", "the image is neither a cubin nor PTX")
    built = int(target[1]), int(target[2])
    # Machine code runs on the later GPUs of its own generation, and PTX on all later ones.
    fits = built <= machine.capability and (not is_cubin or built[0] == machine.capability[0])
    require(fits, "NO_BINARY_FOR_GPU", f"the image is for {built}, the GPU {machine.capability}")
    require(image.toolkit <= machine.driver_version[0], "INVALID_IMAGE", "the driver is too old")
    return image


def _elf_size(header: bytes) -> int:
    """The driver is given no size. An ELF file ends with one of its two tables."""
    programs, sections = struct.unpack_from("<QQ", header, 32)
    program_size, program_count, section_size, section_count = struct.unpack_from("<4H", header, 54)
    return max(programs + program_size * program_count, sections + section_size * section_count)


def _text(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")
