"""Every stage in order.

AOTAutograd -> [forward, backward] -> merge repeats -> reinplace -> partition -> regions -> wrapper
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from fuser import pipeline
from fuser.pytorch import aten, nodes, reports
from fuser.pytorch.partition import Partition
from fuser.pytorch.programs import Settings
from fuser.pytorch.reinplace import reinplace
from fuser.pytorch.repeats import merge_repeats
from fuser.pytorch.reports import GraphReport, RegionReport
from fuser.pytorch.wrapper import Wrapper
from fuser.runtime import private, resolve_device
from fuser.runtime.collector import collector_paused

# They choose how hard Inductor tunes, and whether it records CUDA graphs. Fuser has one way.
_MODES = ("default", "lite", "max-autotune", "max-autotune-no-cudagraphs", "reduce-overhead")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="fuser")` calls with each graph."""
    if mode is not None and mode not in _MODES:
        raise ValueError(f"there is no mode {mode!r}: leave it out, or use one of {_MODES}")
    settings, logs = _settings(options or {}), reports.log_for(private.dynamo_running())
    autograd = private.aot_autograd()
    compiler = autograd.backend(
        inference_compiler=partial(_compile_graph, "inference", settings, logs),
        fw_compiler=partial(_compile_graph, "forward", settings, logs),
        bw_compiler=partial(_compile_graph, "backward", settings, logs),
        partition_fn=autograd.min_cut,
        decompositions=aten.decompositions(),
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = collector_paused(compiler)(module, example_inputs)
    return compiled


backend.reset = reports.forget  # type: ignore[attr-defined]  # for `torch.compiler.reset`


def _settings(options: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in options:
        if name not in known:
            raise ValueError(f"fuser has no option {name!r}: its options are {' and '.join(known)}")
    settings = Settings(**options)
    pipeline.Options(settings.algebra)
    resolve_device(settings.device)
    return settings


def _compile_graph(
    kind: str,
    settings: Settings,
    logs: list[list[GraphReport]],
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
) -> Callable[[list[Any]], list[Any]]:
    """Regions are compiled when they first run, since only then do all sizes have values."""
    merge_repeats(module.graph)
    reinplace(module.graph)
    partition = Partition(module.graph)
    wrapper = Wrapper(module, partition, settings)

    regions = [RegionReport(*pair) for pair in Counter(wrapper.calls).items()]
    left = [x for x in partition.steps if isinstance(x, fx.Node) and nodes.is_about_tensors(x)]
    reasons = {nodes.name_of(x): partition.reasons[x] for x in left}
    summary = GraphReport(kind, regions, Counter(map(nodes.name_of, left)), reasons, wrapper.source)
    for log in logs:
        log.append(summary)
    return private.aot_autograd().boxed(wrapper.function)  # type: ignore[no-any-return]
