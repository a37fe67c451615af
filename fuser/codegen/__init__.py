"""CUDA C++ and LLVM IR from a linearized kernel. The printers decide nothing.

`cuda` and `llvm` walk the statements, and look up each op in `cuda_ops` or `llvm_ops`.
`cuda_words` packs narrow lanes, and `llvm_builder` writes LLVM's syntax. `llvm_dots`, `llvm_avx2`
and `llvm_avx512` have the instructions of particular CPUs, each of which gives the same result as
the plain recipe.
"""

from fuser.codegen.cuda import emit_cuda
from fuser.codegen.llvm import emit_llvm

__all__ = ["emit_cuda", "emit_llvm"]
