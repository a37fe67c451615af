"""Estimates for recorded kernels. `records` reads them, and `accuracy` compares and fits."""

from tools.estimate.records import launches, read

__all__ = ["launches", "read"]
