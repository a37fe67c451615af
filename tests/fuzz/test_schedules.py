"""Any manual schedule gives NumPy's result or a ScheduleError; `check` lists the invariants."""

from collections import Counter

import pytest

from tests.fuzz.schedules import check

SEEDS = 200


def run(seeds, device=None):
    kinds = Counter()
    for seed in seeds:
        try:
            kinds.update(check(seed, device))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return kinds


def test_random_schedules_are_interpreted_like_numpy():
    kinds = run(range(SEEDS))

    assert kinds["accepted"] > 0.85 * SEEDS
    for kind in ("promoted", "arrays", "cyclic", "propagate", "update"):
        assert kinds[kind] > 0.1 * SEEDS, kind
    for kind in ("replay", "path", "disturbed", "threads"):
        assert kinds[kind] > 0.03 * SEEDS, kind


@pytest.mark.parametrize(("device", "count"), [("cpu", 30), ("sim", 10)])
def test_random_schedules_run_like_numpy(device, count):
    assert run(range(SEEDS, SEEDS + count), device)["accepted"] > 0.7 * count
