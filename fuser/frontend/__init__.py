"""The two ways to write a fusion: nvFuser's FusionDefinition, and `jit` with PyTorch's names."""

from fuser.frontend.declarations import compute_tensor_descriptor
from fuser.frontend.definition import FusionDefinition
from fuser.frontend.recording import Scalar, Tensor, Vector
from fuser.frontend.tracing import jit

__all__ = [
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "Vector",
    "compute_tensor_descriptor",
    "jit",
]
