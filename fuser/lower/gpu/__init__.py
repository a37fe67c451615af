"""What lowering does only for a GPU. All of it is for speed, and none changes a result.

`coalesce` sends scattered accesses through shared memory, `dots` groups products of bytes, and
`narrow` picks 32-bit indices.
"""
