"""Schedule y = x + broadcast(-w) by hand, and pass the schedule through the broadcast.

Only y is scheduled. The tensors on w's side lack the axis of 3, so their loops come out too
short; loop promotion widens the one that they share with y.
"""

import numpy as np

from fuser import DataType, ops
from fuser.idmodel import IdModel
from fuser.ir import Fusion
from fuser.pipeline import compile_scheduled
from fuser.runtime import resolve_device
from fuser.scheduler import MaxPosCalculator, inline_at, schedule_like

fusion = Fusion()
x = ops.input(fusion, [3, 6], DataType.Float)
w = ops.input(fusion, [6], DataType.Float)
negated = ops.neg(fusion, w)
spread = ops.broadcast(fusion, negated, [True, False])
y = ops.output(fusion, ops.add(fusion, x, spread))

y.merge(0).split(0, 4)
schedule_like(fusion, y, update_loop_domain_only=True)
inline_at(MaxPosCalculator(fusion), [negated, spread], 1)

model = IdModel(fusion)
for tv in (negated, spread, y):
    own = [axis.extent for axis in tv.loop]
    promoted = [model.promotion(axis).extent for axis in tv.loop]
    print(f"{tv.name} has loops {own}, promoted to {promoted}")

inputs = [np.arange(18, dtype=np.float32).reshape(3, 6), np.arange(6, dtype=np.float32)]
(result,) = compile_scheduled(fusion, resolve_device("cpu", inputs))(*inputs)
np.testing.assert_array_equal(result, inputs[0] - inputs[1])
