import pytest

from ..support.targets import TARGETS

OURS = [target for target in TARGETS if "fp32" in target.name]


@pytest.fixture(params=[pytest.param(target, id=target.name, marks=target.marks) for target in OURS])
def target(request):
    with request.param.active() as active:
        yield active
