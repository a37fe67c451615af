"""A stand-in for NVIDIA's libcuda.so.1."""
