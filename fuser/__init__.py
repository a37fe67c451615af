"""A fusion compiler for memory-bound tensor programs, on CUDA and CPU."""
