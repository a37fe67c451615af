"""Entry points for memory. Device addresses are the host's, so each copy checks its direction."""

from __future__ import annotations

import ctypes
import functools

from cuda.bindings.driver import CUmemorytype, CUpointer_attribute

from fuser import sim
from tools.libcuda.entry import Int, Needs, Refusal, entry, put, put_int, require
from tools.libcuda.state import StandIn


def _require_block(cuda: StandIn, address: int) -> None:
    require(cuda.gpu.find(address), "INVALID_VALUE", f"{address:#x} is no memory of this context")


def _require_pools(cuda: StandIn, stream: int) -> None:
    require(cuda.machine.pools, "NOT_SUPPORTED", "this GPU has no memory pools")
    if cuda.gpu.capture_status(stream) == "none":
        cuda.check_unsafe()


def _free(free: functools.partial[None]) -> None:
    try:
        free()
    except sim.StaleHandleError as error:
        raise Refusal("INVALID_VALUE", str(error)) from None


@entry("cuMemGetInfo_v2")
def memory_info(cuda: StandIn, free: int, total: int) -> None:
    put(free, cuda.gpu.memory_bytes - cuda.gpu.used_bytes)
    put(total, cuda.gpu.memory_bytes)


@entry("cuMemAlloc_v2")
def allocate(cuda: StandIn, out: int, nbytes: int) -> None:
    cuda.check_unsafe()
    put(out, cuda.gpu.allocate(nbytes))


@entry("cuMemFree_v2")
def free(cuda: StandIn, address: int) -> None:
    cuda.check_unsafe()
    if address:
        _free(functools.partial(cuda.gpu.free, address))


@entry("cuMemAllocAsync")
def allocate_async(cuda: StandIn, out: int, nbytes: int, stream: int) -> None:
    _require_pools(cuda, stream := cuda.context.stream(stream))
    put(out, cuda.gpu.allocate(nbytes, stream) if nbytes else 0)


@entry("cuMemFreeAsync")
def free_async(cuda: StandIn, address: int, stream: int) -> None:
    _require_pools(cuda, stream := cuda.context.stream(stream))
    _free(functools.partial(cuda.gpu.free, address, stream))


@entry("cuMemHostAlloc", "cuMemAllocHost_v2")
def allocate_host(cuda: StandIn, out: int, nbytes: int) -> None:
    cuda.check_unsafe()
    address = cuda.gpu.allocate_mapped(nbytes)
    ctypes.memset(address, 0xA5, nbytes)  # a driver promises no zeros
    put(out, address)


@entry("cuMemFreeHost")
def free_host(cuda: StandIn, address: int) -> None:
    cuda.check_unsafe()
    _free(functools.partial(cuda.gpu.free_mapped, address))


@entry("cuMemHostGetDevicePointer_v2")
def mapped_address(cuda: StandIn, out: int, address: int) -> None:
    block = cuda.gpu.find(address)
    require(block and block.kind == "mapped", "INVALID_VALUE", f"{address:#x} is not mapped")
    put(out, address)


@entry("cuMemGetAddressRange_v2")
def address_range(cuda: StandIn, base: int, nbytes: int, address: int) -> None:
    require(block := cuda.gpu.find(address), "NOT_FOUND", f"nothing holds {address:#x}")
    for out, value in ((base, block.address), (nbytes, block.nbytes)):
        if out:
            put(out, value)


@entry("cuPointerGetAttribute", needs=Needs.INIT)
def pointer_attribute(cuda: StandIn, out: int, which: Int, address: int) -> None:
    homes = [(each, block) for each in cuda.contexts.values() if (block := each.gpu.find(address))]
    require(homes, "INVALID_VALUE", f"no context knows {address:#x}")
    context, block = homes[0]
    kind = getattr(
        CUmemorytype, "CU_MEMORYTYPE_" + ("HOST" if block.kind == "mapped" else "DEVICE")
    )
    answers = {
        "CONTEXT": (put, context.handle),
        "MEMORY_TYPE": (put_int, kind.value),
        "DEVICE_POINTER": (put, address),
        "DEVICE_ORDINAL": (put_int, context.ordinal),
        "RANGE_START_ADDR": (put, block.address),
        "RANGE_SIZE": (put, block.nbytes),
    }
    name = CUpointer_attribute(which).name.removeprefix("CU_POINTER_ATTRIBUTE_")
    require(name in answers, "NOT_SUPPORTED", f"the stand-in lacks the attribute {name}")
    write, value = answers[name]
    write(out, value)


def _is_pageable(cuda: StandIn, address: int, stream: int) -> bool:
    """Whether a copy handles this host memory during the call. A graph cannot."""
    blocks = [block for each in cuda.contexts.values() if (block := each.gpu.find(address))]
    is_host = all(block.kind == "mapped" for block in blocks)
    require(address and is_host, "INVALID_VALUE", f"{address:#x} is not host memory")
    return not blocks and cuda.gpu.capture_status(stream) == "none"


@entry("cuMemcpyHtoDAsync_v2")
def upload(cuda: StandIn, address: int, host: int, nbytes: int, stream: int) -> None:
    stream = cuda.context.stream(stream)
    if not nbytes:
        return
    _require_block(cuda, address)
    if _is_pageable(cuda, host, stream):
        staged = ctypes.create_string_buffer(ctypes.string_at(host, nbytes))
        cuda.gpu.copy(address, ctypes.addressof(staged), nbytes, stream)
        cuda.gpu.enqueue(lambda: staged, stream)  # keeps it alive until then
    else:
        cuda.gpu.copy(address, host, nbytes, stream)


@entry("cuMemcpyDtoHAsync_v2")
def download(cuda: StandIn, host: int, address: int, nbytes: int, stream: int) -> None:
    stream = cuda.context.stream(stream)
    if not nbytes:
        return
    _require_block(cuda, address)
    pageable = _is_pageable(cuda, host, stream)
    cuda.gpu.copy(host, address, nbytes, stream)
    if pageable:
        cuda.context.wait(cuda.gpu.synchronize, stream)


@entry("cuMemcpyDtoDAsync_v2")
def copy(cuda: StandIn, address: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes:
        _require_block(cuda, address)
        _require_block(cuda, source)
        cuda.gpu.copy(address, source, nbytes, cuda.context.stream(stream))


@entry("cuMemcpyHtoD_v2")
def upload_now(cuda: StandIn, address: int, host: int, nbytes: int) -> None:
    cuda.check_unsafe()
    upload(cuda, address, host, nbytes, 0)
    cuda.context.wait(cuda.gpu.synchronize, 0)


@entry("cuMemcpyDtoH_v2")
def download_now(cuda: StandIn, host: int, address: int, nbytes: int) -> None:
    cuda.check_unsafe()
    download(cuda, host, address, nbytes, 0)
    cuda.context.wait(cuda.gpu.synchronize, 0)


@entry("cuMemcpyDtoD_v2")
def copy_on_legacy(cuda: StandIn, address: int, source: int, nbytes: int) -> None:
    copy(cuda, address, source, nbytes, 0)  # CUDA does not wait for this one either


def _define_fills(width: int) -> None:
    @entry(f"cuMemsetD{8 * width}Async")
    def fill(cuda: StandIn, address: int, value: Int, count: int, stream: int) -> None:
        if count:
            _require_block(cuda, address)
            require(address % width == 0, "INVALID_VALUE", f"{address:#x} is misaligned")
            pattern = value.to_bytes(4, "little")[:width]
            cuda.gpu.fill(address, pattern, count, cuda.context.stream(stream))

    @entry(f"cuMemsetD{8 * width}_v2")
    def fill_on_legacy(cuda: StandIn, address: int, value: Int, count: int) -> None:
        fill(cuda, address, value, count, 0)


for _width in (1, 2, 4):
    _define_fills(_width)
