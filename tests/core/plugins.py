"""A plug-in that computes with `math`, records what it is asked, and fails where it is told to."""

from attn_dispatch import Backend
from attn_dispatch.backends.math import BACKEND as MATH


class Spy(Backend):
    def __init__(self, name="spy", *, fails_in=None, error=None):
        self.name = name
        self.fails_in = fails_in
        self.error = error or RuntimeError("the kernel broke")
        self.stages = []
        self.calls = []

    def reach(self, stage):
        self.stages.append(stage)
        if stage == self.fails_in:
            raise self.error

    def support(self, device):
        self.reach("support")
        return MATH.support(device)

    def unavailable(self, device):
        self.reach("unavailable")

    def declines(self, call, tensors):
        self.reach("declines")
        return []

    def prepare(self, call, tensors):
        self.reach("prepare")
        self.calls.append(call)
        return _SpyPlan(self, MATH.prepare(call, tensors))


class _SpyPlan(Backend.Plan):
    def __init__(self, spy, inner):
        self.spy, self.inner = spy, inner

    def forward(self, tensors):
        self.spy.reach("forward")
        return self.inner.forward(tensors)

    def backward(self, *arguments):
        self.spy.reach("backward")
        return self.inner.backward(*arguments)
