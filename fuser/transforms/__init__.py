"""Rewrites of a Fusion that keep its values, to rounding. They come before any loop is chosen.

complexes      turn each complex tensor into two real ones
stores         make a write to part of an input cost what that part does
forwarding     let a read of that part take the values that were written
scatters       say what becomes of a store through an index
roundings      drop the half-type roundings that nothing can tell
merges         give a product the axes that its callers merged
algebra/       take factors out of sums, so that quantised ones add integers
exponentials   note those that need only part of their range
online/        a reduction and those that depend on it, in one pass
rfactor        a reduction in two stages

`contractions` rewrites nothing: it tells a product's axes apart.
"""
