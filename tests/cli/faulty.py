from ..core.plugins import Spy


class Faulty(Spy):
    """Computes with `math`, and then gets one result wrong by a quarter."""

    def __init__(self, result):
        super().__init__("faulty")
        self.result = result

    def prepare(self, call, tensors):
        plan = super().prepare(call, tensors)
        forward, backward = plan.forward, plan.backward

        def wrong_forward(tensors):
            out, *rest = forward(tensors)
            return out * 1.25, *rest

        def wrong_backward(*arguments):
            grads = backward(*arguments)
            return grads._replace(**{self.result: getattr(grads, self.result) * 1.25})

        if self.result == "out":
            plan.forward = wrong_forward
        else:
            plan.backward = wrong_backward
        return plan
