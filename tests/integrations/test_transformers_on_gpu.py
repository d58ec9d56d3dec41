"""The random models in float16 through `flash`: as close to float32 as eager attention in float16 is."""

import copy

import pytest
import torch

import attn_dispatch

from .checks import relative_error, served
from .models import FAMILIES, OneByOne, logits_and_gradients, packed_inputs, padded_batch, random_pair

pytestmark = pytest.mark.gpu
# One worker takes a family's tests, and so compiles its kernels once.
each_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in FAMILIES]
)


@pytest.fixture(autouse=True)
def _prefer_flash():
    torch.compiler.reset()
    with attn_dispatch.configure(priority=["flash"]):
        yield


def three_models(family):
    """Return ours and eager in float16, and eager in float32 with the same weights."""
    ours, eager = (model.half().cuda() for model in random_pair(family))
    return ours, eager, copy.deepcopy(eager).float()


def on_gpu(inputs):
    return {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def assert_as_close(actual, eager, exact):
    for ours, theirs, truth in zip(actual, eager, exact, strict=True):
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)


@each_family
@pytest.mark.parametrize("how", ["left", "right", "packed", "packed and compiled", "left and compiled"])
def test_logits_and_gradients(family, how):
    ours, *references = three_models(family)
    if how.startswith("packed"):
        inputs, references = on_gpu(packed_inputs("cu_seq_lens")), map(OneByOne, references)
    else:
        inputs = on_gpu(padded_batch(how.split()[0]))
    if how.endswith("compiled"):
        ours.compile(fullgraph=True, backend="aot_eager")
    keep = inputs["attention_mask"]
    with served("flash", at_least=2):
        actual = logits_and_gradients(ours, inputs, keep)
    assert_as_close(actual, *(logits_and_gradients(model, inputs, keep) for model in references))


def check_generation(family, **options):
    ours, *references = three_models(family)
    batch = on_gpu(padded_batch("left"))
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    with served("flash", at_least=2):
        result = ours.generate(**batch, max_new_tokens=8, do_sample=False, **outputs, **options)
    # Rounding may change a greedy choice, so the references read our text.
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 7), value=1)
    inputs = {
        "input_ids": result.sequences[:, :-1],
        "attention_mask": mask,
        "position_ids": mask.cumsum(1) - 1,
    }
    with torch.no_grad():
        expected = [[model(**inputs).logits[:, -8:].float()] for model in references]
    assert_as_close([torch.stack(result.logits, 1)], *expected)


@each_family
def test_generation(family):
    check_generation(family)


def test_generation_on_a_static_cache_with_inductor_and_cuda_graphs():
    check_generation("mistral", cache_implementation="static")
