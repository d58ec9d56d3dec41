"""What a backend may decline although its declaration covers the call. Any other refusal fails the test."""

from importlib.util import find_spec
from unittest import mock

import attn_dispatch
from attn_dispatch._selection import registry
from attn_dispatch.backends.cudnn import library


def having(*features):
    return lambda call: not call.features.isdisjoint(features)


def is_huge(call):
    return max(call.batch, call.heads, call.q_len) >= 2**16 or call.q_len * call.kv_len >= 2**21


additive, banded = having("mask", "bias"), having("causal", "window")
padded = having("kv_starts", "kv_lens", "q_offsets")

# Words of a reason, and the calls for which it may be given.
TORCH_KERNELS = {
    "at most 65535 rows": is_huge,
    "with 32 bits": lambda call: is_huge(call) or call.q_len == 130,
    "additive mask of over": is_huge,
    "a gradient for each of over": lambda call: is_huge(call) and "bias_grad" in call.features,
    "in no fixed order": lambda call: call.training and "deterministic" in call.features,
    "round the bias": having("bias"),
    "sees no key": lambda call: (
        "lse" in call.features and (additive(call) or padded(call) or "empty_rows" in call.features)
    ),
    "bounds of its own": lambda call: "bias_grad" in call.features and padded(call),
}
OUR_KERNELS = {"in no fixed order": lambda call: {"captured_grad", "deterministic"} <= call.features}
SHORT_SEQUENCES = {"rows of workspace": lambda call: "packed" in call.features and call.batch > 500}
EXPECTED = {
    "fp32": OUR_KERNELS,
    "flash": OUR_KERNELS
    | {
        "takes head dims up to 512": lambda call: call.training and call.head_dim > 512,
        "lists/backward, does not support": lambda call: (
            call.training and "kv_indices" in call.features and having("score_mod", "bias_grad")(call)
        ),
        "too little shared memory": lambda call: (
            call.device.arch == 75 and call.head_dim + call.value_dim > 448
        ),
    },
    "sdpa": TORCH_KERNELS,
    "xformers": TORCH_KERNELS
    | SHORT_SEQUENCES
    | {"packed": lambda call: "packed" in call.features and banded(call)},
    "fa4": SHORT_SEQUENCES
    | {
        "at most 65535 rows": is_huge,
        "with 32 bits": TORCH_KERNELS["with 32 bits"],
        "on Blackwell": lambda call: max(call.head_dim, call.value_dim) > 128,
        "over the head dim": lambda call: call.value_dim > call.head_dim,
        "but not both": lambda call: {"kv_lens", "packed"} <= call.features,
        "equal head dims": lambda call: call.training and "value_dim" in call.features,
        "with the last key": lambda call: banded(call) and call.q_offset is not None,
        "the sinks' gradient": lambda call: call.training and {"sinks", "packed"} <= call.features,
    },
    "cudnn": {
        "at most 65535 rows": is_huge,
        "2**31 elements": is_huge,
        "with over": is_huge,
        "quadratic memory": lambda call: call.training and "deterministic" in call.features,
        "queries with the": having("offset"),
        "sides in 32 bits": having("window"),
        "single query": lambda call: call.q_len == 1,
        "multiple of 1/16": lambda call: call.dropout_p * 16 % 1 != 0,
        "multiple of 128": lambda call: call.training and call.q_len % 128 != 0,
        "needs nvidia-cudnn-frontend": lambda call: library.load().through_torch,
        "every probability": lambda call: call.dropout_p == 1,
        "finfo.min": lambda call: {"bias", "lse"} <= call.features,
        "multiple of 16 keys": having("bias_grad"),
        "unchecked on": having("dropout", "sinks"),
        "packed sequences": having("packed"),
    },
}
EXPECTED_OF_SDPA_ON_CPU = {
    "finfo.min": lambda call: call.training and "bias" in call.features,
    "out of bounds with grouped heads": having("gqa"),
}
# Results of another library that miss the tolerance, by target, options and seed. The memory-efficient kernel
# rounds a probability to float16 before it takes the score's gradient. Here a key's only one is 7e-7.
KNOWN_MISSES = {("sdpa-cuda", "float16-d96-causal-lens", 1): ("d_k",)}
# The packages that these backends need are extras.
OPTIONAL = {"cudnn": "cudnn", "fa4": "flash_attn", "xformers": "xformers"}


def expected_refusal(name, arguments, stands_for=None):
    """Return a forced backend's reasons against a call."""
    backend = registry.load(name)
    with (
        mock.patch.object(backend, "unavailable", wraps=backend.unavailable) as unavailable,
        mock.patch.object(backend, "declines", wraps=backend.declines) as declines,
    ):
        reasons = attn_dispatch.explain(**arguments, backend=name).candidates[0].reasons
    assert not any(reason.startswith("failed") for reason in reasons), reasons
    if declines.called:
        call, expected = declines.call_args.args[0], EXPECTED.get(stands_for or name, {})
        if (name, call.device.type) == ("sdpa", "cpu"):
            expected = EXPECTED_OF_SDPA_ON_CPU
        for reason in reasons:
            allowed = any(words in reason and applies(call) for words, applies in expected.items())
            assert allowed, f"{name} declines unexpectedly ({call}): {reason}"
    elif unavailable.called:
        assert name in OPTIONAL, f"{name} is unavailable: {reasons}"
        assert not find_spec(OPTIONAL[name]), f"{name} is installed but unavailable: {reasons}"
    return reasons
