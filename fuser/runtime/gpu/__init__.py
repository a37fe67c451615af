"""Running CUDA kernels: one `driver` protocol, its three implementations, and the device on top."""
