"""The `printer` walks the statements, and looks up `ops`. `builder` writes LLVM's syntax.

`dots`, `avx2` and `avx512` have the instructions of particular CPUs, each of which gives the same
result as the plain recipe. `masks` keeps a masked load masked.
"""
