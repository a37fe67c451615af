"""What only a real GPU can show: CUDA tensors, busy streams, graphs, CuPy and JAX.

    pytest tests/on_gpu --device cuda
    pytest tests/on_gpu --rehearse     # on CPU tensors, to check the tests themselves

Each test runs in a worker process that a failure replaces, so none inherits a broken context or an
open capture. Arguments are pickled, so there are no fixtures.
"""

from contextlib import closing

import pytest

from tests.fuzz.worker import Failure, Worker
from tests.on_gpu.card import ON_CARD, run_test

SECONDS = 90  # after which a test has hung


@pytest.fixture(scope="session")
def worker():
    with closing(Worker(SECONDS)) as process:
        yield process


@pytest.fixture(autouse=True)
def in_a_worker(request, worker):
    config, has = request.config, request.node.get_closest_marker
    if not ON_CARD and (has("card") or not config.getoption("rehearse")):
        pytest.skip("needs a PyTorch with CUDA, and a GPU")
    if ON_CARD and "cuda" not in (config.getoption("device") or ()):
        pytest.skip("needs --device cuda")
    if has("alone") and hasattr(config, "workerinput"):
        pytest.skip("needs the GPU to itself: run it without -n")
    if has("fresh"):
        worker.close()


def pytest_pyfunc_call(pyfuncitem):
    worker, spec = pyfuncitem.funcargs["worker"], getattr(pyfuncitem, "callspec", None)
    outcome = worker.attempt(run_test, pyfuncitem.obj, spec.params if spec else {})
    if isinstance(outcome, Failure):
        worker.close()
        pytest.fail(outcome.report, pytrace=False)
    if outcome:
        pytest.skip(outcome)
    return True
