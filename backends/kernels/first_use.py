"""The first-use check. On an architecture that the tests have not run on, kernels prove themselves first.

A small call, pinned to the same configs and so to the same compiled kernels, is compared with the reference.
That happens once, since the verdict is kept beside the kernels on disk.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import AttnDispatchError, Call, Device, Pin, Tensors, get_config, judge, log
from ..jit import cache, compiler, driver
from ..jit.compiler import Variant
from .plan import Choice, KernelPlan, Program, with_bounds
from .probe import Arguments, described, probes

# The architectures on which the whole suite has passed.
TESTED = frozenset({90})
# Of the tests' tolerance. A broken kernel is far outside it, and a false alarm costs a user the backend.
_MARGIN = 2
PASSED = b"passed"

_passed: set[tuple[Device, frozenset[Variant]]] = set()


class WrongResultError(AttnDispatchError, RuntimeError):
    """Kernels disagreed with the reference."""


class Trial(NamedTuple):
    arguments: Arguments
    call: Call
    tensors: Tensors
    choices: list[Choice]


def check(backend: str, program: Program, tensors: Tensors) -> None:
    """Raise WrongResultError if a program's kernels fail the check, or have failed it before."""
    variants = program.variants.values()
    prove(backend, program.call.device, variants, tensors.q, lambda: _verdict(backend, program, tensors))


def prove(
    backend: str, device: Device, variants: Iterable[Variant], q: Tensor, trial: Callable[[], bytes]
) -> None:
    """Likewise for any kernels, given a trial that returns PASSED or says what is wrong."""
    if device.real_arch in TESTED or (key := (device, frozenset(variants))) in _passed:
        return
    path = _verdict_path(*key)
    verdict = cache.read(path)
    if verdict is None:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        # A new thread has none of the caller's modes, such as inference mode or a checkpoint's hooks.
        try:
            with ThreadPoolExecutor(1) as pool:
                job = pool.submit(trial)
        except RuntimeError:  # The interpreter is shutting down.
            return
        verdict = job.result()
        cache.write(path, verdict, warn=False)
        log.info(backend, "first-use check of %s: %s", _names(key[1]), verdict.decode())
    if verdict != PASSED:
        raise WrongResultError(
            f"the kernels {_names(key[1])} gave a wrong result in their first-use check on {device}: "
            f"{verdict.decode()}. Please report this to attn-dispatch's maintainers, with the output of "
            f"`attn-dispatch info` and `attn-dispatch check`. Delete {path} to check again."
        )
    _passed.add(key)


def _names(variants: frozenset[Variant]) -> str:
    return ", ".join(sorted({variant.name for variant in variants}))


def _verdict_path(device: Device, variants: frozenset[Variant]) -> Path:
    """A verdict holds for the same code, on the same kind of GPU, under the same driver."""
    folder = get_config().cache_dir
    kernels = sorted(compiler.cache_path(v, compiler.choose_target(device, v), folder) for v in variants)
    key = [path.name for path in kernels], device._replace(ordinal=None), driver.cuda_version()
    return kernels[0].with_name(f"verdict-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin")


def trial_of(program: Program, tensors: Tensors) -> Trial:
    """Return a small call on which the program's own configs can be pinned."""
    trials = []
    for arguments in probes(program.call, tensors):
        call, moved = described(arguments, program.call)
        # Whether blocks split the sum of a bias's gradient is no part of a config. On one SM they don't.
        for small in (call, dataclasses.replace(call, device=call.device._replace(multiprocessors=1))):
            choices = [_pinned(choice, with_bounds(small), moved) for choice in program.choices]
            if all(choices):
                trials.append(Trial(arguments, small, moved, [*filter(None, choices)]))
    if not trials:
        raise WrongResultError(f"no small call can check the kernels for this one ({program.call})")
    return max(trials, key=lambda trial: len(variants_of(trial).items() & program.variants.items()))


def variants_of(trial: Trial) -> dict[str, Variant]:
    return Program(with_bounds(trial.call), trial.tensors, trial.choices).variants


def _pinned(choice: Choice, call: Call, t: Tensors) -> Choice | None:
    """Find a config with the same tile, and with as much of the same split as this call allows."""
    family, wanted = choice
    if family.supports(call, t):
        return None
    alike = [config for config in family.candidates(call, t) if config.tile == wanted.tile]
    return Choice(family, max(alike, key=Pin(family.name, wanted.values).agreement)) if alike else None


def _verdict(backend: str, program: Program, tensors: Tensors) -> bytes:
    """A program with a kernel for latent caches gets a second trial, whose values are a view of its keys."""
    arguments, call, tensors, _ = trial = trial_of(program, tensors)
    verdict = _try(backend, trial)
    if verdict != PASSED or "latent" not in program.variants:
        return verdict
    arguments = arguments | {
        "v": arguments["k"].detach()[..., : call.value_dim].requires_grad_(call.training)
    }
    tensors = tensors._replace(v=tensors.k[..., : call.value_dim])
    return _try(backend, trial._replace(arguments=arguments, tensors=tensors))


def _try(backend: str, trial: Trial) -> bytes:
    """Return the verdict. The reference runs on the CPU, which shares no compiler with the kernels."""
    arguments, call, tensors, choices = trial
    d_out: Tensor | None = None
    with torch.cuda.device_of(tensors.q):
        plan = KernelPlan(call, tensors, lambda bounded, t: Program(bounded, t, choices).load(backend))
        out, lse, saved = plan.forward(tensors)
        results = {"out": out} if lse is None else {"out": out, "lse": lse}
        if lse is not None and call.training:
            generator = torch.Generator("cpu").manual_seed(1)
            d_out = torch.randn(out.shape, generator=generator, dtype=out.dtype, device="cpu")
            grads = plan.backward(tensors, out, lse, saved, d_out.to(out.device), None)._asdict()
            results |= {
                f"d_{name}": x.to(arguments[name].dtype) for name, x in grads.items() if isinstance(x, Tensor)
            }
    in_8_bits = choices[0].family.in_8_bits
    verdicts = judge({name: x.cpu() for name, x in results.items()}, arguments, d_out, None, in_8_bits)
    wrong = [f"{name} is {v}" for name, v in verdicts.items() if not v.error <= _MARGIN * v.allowed]
    return "; ".join(wrong).encode() or PASSED
