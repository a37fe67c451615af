"""Checks on a schedule that would otherwise lower to a wrong kernel."""

from __future__ import annotations

from fuser.errors import ScheduleError
from fuser.idmodel import Direction
from fuser.ir import Resize, TensorView
from fuser.lower.index import Point
from fuser.scheduler import MaxPosCalculator
from fuser.symbolic import proves


def check_coverage(tv: TensorView, point: Point, calc: MaxPosCalculator) -> None:
    """Loops that a resize has trimmed may skip only elements that nothing stores or reads."""
    for transform, direction in point.steps:
        if not isinstance(transform, Resize):
            continue
        backward = direction is Direction.backward
        amounts = (transform.left, transform.right)
        if all(proves(x >= 0 if backward else x <= 0) for x in amounts):
            continue
        trimmed = transform.outputs[0] if backward else transform.inputs[0]
        if tv in calc.model.fusion.outputs:
            raise ScheduleError(
                f"the loops of output {tv} visit only {trimmed}, a part of it: schedule it from "
                "a reference that is at least as large"
            )
        for consumer in calc.consumers[tv]:
            edge = calc.edge(tv, consumer)
            # The consumer's counterpart is most likely behind the loop at the same depth.
            aligned = (
                pair for ends in zip(tv.loop, consumer.loop) for pair in edge.match(*ends) or ()
            )
            if all(x is not trimmed for x, _ in aligned) and not any(
                edge.match(trimmed, x) for x in consumer.ids
            ):
                raise ScheduleError(
                    f"the loops of {tv} visit only {trimmed}, but {consumer} reads other "
                    "elements: give that use its own copy, as propagate_to_inputs does"
                )
