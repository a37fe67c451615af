"""Which tensors go through memory, and which share a kernel. `segment.partition` is the way in.

cuts         those that are plain from the graph's shape
summaries    those between a reduction and another of its results
large_parts  those that bound a kernel's size
partials     those that give a long reduction more blocks
limits       those bounds
states       what is stored in place of a reduction with several accumulators
orientations the copies that tell a square's rows from its columns
parts        what lies between the cuts, as fusions
delegation   the calls to libraries between the kernels

`cascades`, `scans` and `stencils` have the cuts around those.
"""
