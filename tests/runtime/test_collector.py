import gc

import pytest

from fuser.runtime.collector import collector_paused
from tools.workloads import WORKLOADS


def test_a_compile_sets_off_few_collections():
    workload = WORKLOADS["rope_llama3"](3)
    fd, started = workload.define(), []
    gc.collect()
    gc.callbacks.append(lambda phase, details: started.append(details["generation"]))
    try:
        fd.compile(workload.inputs)
    finally:
        gc.callbacks.pop()

    assert set(started) <= {0}


def test_the_collector_resumes_after_an_error():
    @collector_paused
    def fail():
        assert not collector_paused(gc.isenabled)()
        assert not gc.isenabled()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        collector_paused(gc.isenabled)()
        assert not gc.isenabled()
    finally:
        gc.enable()
