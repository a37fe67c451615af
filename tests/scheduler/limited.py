import fuser
from fuser.pipeline import Options, compile_fusion
from fuser.runtime import resolve_device
from fuser.scheduler.segmenter.limits import Limits


def compile_within(function, inputs, device, params=(), **limits):
    """A program whose kernels keep to lower limits, so that a small graph is cut."""
    options = Options(params=params, limits=Limits(**limits))
    return compile_fusion(fuser.jit(function).bind(inputs), resolve_device(device), options)
