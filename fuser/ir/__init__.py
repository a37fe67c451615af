"""The tensor-level IR: IterDomains, transforms, TensorViews, expressions and the Fusion."""

from fuser.ir.domain import (
    BLOCK,
    GRID,
    IterDomain,
    IterType,
    Merge,
    ParallelType,
    Resize,
    Split,
    Transform,
    history,
    merge,
    resize,
    split,
)
from fuser.ir.exprs import Cat, Copy, Pad, Pointwise, TensorExpr, Value
from fuser.ir.fusion import Fusion, ancestors, clone_tensor, define, producers, replace_operand
from fuser.ir.sizes import Sizes
from fuser.ir.tensor import Layout, TensorView

__all__ = [
    "BLOCK",
    "GRID",
    "Cat",
    "Copy",
    "Fusion",
    "IterDomain",
    "IterType",
    "Layout",
    "Merge",
    "Pad",
    "ParallelType",
    "Pointwise",
    "Resize",
    "Sizes",
    "Split",
    "TensorExpr",
    "TensorView",
    "Transform",
    "Value",
    "ancestors",
    "clone_tensor",
    "define",
    "history",
    "merge",
    "producers",
    "replace_operand",
    "resize",
    "split",
]
