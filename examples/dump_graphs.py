"""Write RoPE's fusion and its ID graphs as Graphviz files.

python examples/dump_graphs.py DIRECTORY && dot -Tpng -O DIRECTORY/*.dot
"""

import sys
from pathlib import Path

import numpy as np

import fuser
from fuser.idmodel import fusion_to_dot


@fuser.jit
def rope(x, cos, sin):
    return x * cos + fuser.cat([-x[..., 64:], x[..., :64]], -1) * sin


inputs = [np.zeros(shape, np.float32) for shape in [(32, 512, 128), (512, 128), (512, 128)]]
model = rope.id_model(*inputs)
graphs = {mode: model.to_dot(mode) for mode in ("exact", "almost_exact", "broadcast")}
graphs["fusion"] = fusion_to_dot(model.fusion)
# Tensors share no loops until they are scheduled and inlined.
graphs["loop"] = rope.id_model(*inputs, scheduled=True).to_dot("loop")

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "graphs")
directory.mkdir(parents=True, exist_ok=True)
for name, text in graphs.items():
    (directory / f"{name}.dot").write_text(text, encoding="utf-8")
    print(directory / f"{name}.dot")
