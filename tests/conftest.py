import pytest


@pytest.fixture(params=["cpu", "sim"])
def device(request):
    return request.param
