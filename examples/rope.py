"""Rotary position embedding of queries and keys, as one kernel, in both front ends."""

import numpy as np

import fuser
from fuser import DataType, FusionDefinition

random = np.random.default_rng(0)
q = random.standard_normal((32, 100, 128), np.float32)
k = random.standard_normal((8, 100, 128), np.float32)
angles = np.outer(np.arange(100), np.tile(10_000 ** -(np.arange(64) / 64), 2)).astype(np.float32)
cos, sin = np.cos(angles), np.sin(angles)


@fuser.jit
def rope(q, k, cos, sin):
    return [x * cos + fuser.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in (q, k)]


# The same with nvFuser's builder, where -1 is a size that each call may choose.
with FusionDefinition() as fd:
    xs = [fd.define_tensor([-1, -1, 128], True, DataType.Float) for _ in (q, k)]
    c, s = (fd.define_tensor([-1, 128], True, DataType.Float) for _ in (cos, sin))
    for x in xs:
        low = fd.ops.slice(x, [0, 0, 0], [x.size(0), x.size(1), 64])
        high = fd.ops.slice(x, [0, 0, 64], [x.size(0), x.size(1), 128])
        fd.add_output(x * c + fd.ops.cat([-high, low], -1) * s)

expected = [x * cos + np.concatenate([-x[..., 64:], x[..., :64]], -1) * sin for x in (q, k)]
for results in (rope(q, k, cos, sin), fd.execute([q, k, cos, sin])):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
print(fd.compile([q, k, cos, sin]).explain())
