"""The passes that every machine gets for speed.

`tails` and `unswitch` move guards out of inner loops. `unroll` makes copies, and `reductions` and
`scans` fold them. `vectorize` makes vectors, and `accesses` dense loads and stores. `products`
finds the bytes for either machine's dot products.
"""
