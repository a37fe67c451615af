"""The workloads by which speed is judged.

`WORKLOADS[name](rows)` scales only the outer extent; without `rows` it has its benchmark size.
"""

from tools.workloads import built, traced
from tools.workloads.base import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Workload", "built", "traced"]
