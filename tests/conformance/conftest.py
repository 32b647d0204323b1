import pytest

from ikun.runtime import DEVICES

pytest.register_assert_rewrite("tests.conformance.cases")


@pytest.fixture(params=DEVICES)
def device(request):
    if reason := DEVICES[request.param].lacks():
        pytest.skip(reason)
    return request.param
