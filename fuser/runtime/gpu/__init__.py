"""Running CUDA kernels, on a `device` or in the `simulator`.

A device compiles by `nvrtc`, and loads kernels through one of the `drivers/` or `pycuda`. `steps`
writes the launches of a program's function, by the streams and the arena of `planning/`. `calls`
and `copied` hold the state of one call, which a `straight` one does without, and `capture` records
one as a CUDA graph. `faults` and `seeds` outlast a call, in `mapped` host memory. `occupancy` is a
figure for profiles.
"""
