import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import attn_dispatch

from .support.targets import TARGETS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: runs our CUDA kernels on the CPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    """A backend's failure must fail the test, not fall back."""
    torch.manual_seed(0)
    with attn_dispatch.configure(on_error="raise"):
        yield


@pytest.fixture(params=[pytest.param(target, id=target.name, marks=target.marks) for target in TARGETS])
def target(request):
    """Each backend on each device that it serves, and the automatic choice."""
    with request.param.active() as active:
        yield active
