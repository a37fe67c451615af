"""From a scheduled Fusion to the kernel IR that back ends print.

Start with `kernel`, which defines that IR, and `passes`, which lists the stages that `program`
runs on each kernel of a fusion. In their order:

    statements              the first kernel, from `loops`, `index`, `arrays` and `legality`
    tails, unswitch         move guards out of inner loops
    launch                  parallel loops become hardware indices
    unroll                  unrolled loops become copies; `reductions` folds those that reduce
    inplace                 outputs that overwrite inputs
    vectorize               lanes become vectors, and `accesses` makes loads and stores dense
    legalize                ops that the target lacks become ops that it has
    linearize               every node gets a place

`cpu` and `gpu` hold the passes for one kind of machine, and `products` what their dot products
share. `dump` prints a kernel, `verify` checks it, and `count` measures its work.
"""
