"""From a scheduled Fusion to the kernel IR that back ends print.

Start with `kernel`, which defines that IR, and `passes`, which lists the stages that `program`
runs on each kernel of a fusion. Roughly in their order:

    build/       the first kernel: loops, indices and arrays
    scatters     stores whose indices may repeat become atomics, or loads and stores
    opt/         guards leave inner loops, unrolled loops become copies, and lanes become vectors
    launch       parallel loops become hardware indices
    inplace      outputs that overwrite inputs
    legalize/    ops that the target lacks become ops that it has
    linearize    every node gets a place

`cpu/` and `gpu/` hold the passes for one kind of machine. `dump` prints a kernel, `verify` checks
it, `count` measures its work, and `names` names it.
"""
