"""The file that tuning writes. It serves as a settings file, and as a table in configs/."""

import json
import math
import textwrap
from collections.abc import Sequence

from .._config import FORMAT_VERSION
from .._device import ARCHITECTURES, Device
from .._rules import Range, Rule
from .grid import FIRST_WITH_BFLOAT16
from .regions import Region, gain

_WIDTH = 110
_MOST_QUOTED = 6
_DEFAULT_ORDERS = {
    "half precision": (["float16", "bfloat16"], ["flash", "cudnn", "xformers", "sdpa", "fp32"]),
    "float32": (["float32"], ["fp32", "sdpa", "xformers"]),
}


def closing_rules(device: Device) -> list[Rule]:
    """Return the order for calls that no measured rule covers. Older GPUs keep their built-in one."""
    if device.arch < FIRST_WITH_BFLOAT16:
        return []
    archs = [arch for arch in ARCHITECTURES if int(arch.removeprefix("sm_")) >= FIRST_WITH_BFLOAT16]
    return [
        Rule.model_validate({"name": name, "when": {"arch": archs, "dtype": dtypes}, "prefer": prefer})
        for name, (dtypes, prefer) in _DEFAULT_ORDERS.items()
    ]


def measured_rules(regions: Sequence[Region]) -> list[Rule]:
    return [
        Rule(name=f"measured {number}", when=region.when, prefer=(region.backend,))
        for number, region in enumerate(regions, start=1)
    ]


def render(heading: str, regions: Sequence[Region], closing: Sequence[Rule]) -> str:
    blocks = [_comment(heading), f"format_version = {FORMAT_VERSION}"]
    for region, rule in zip(regions, measured_rules(regions), strict=True):
        blocks.append(f"{_evidence(region)}\n{_rule(rule)}")
    if not regions:
        blocks.append(_comment("No backend beat the default choice by the margin."))
    if closing:
        blocks.append(_comment("The default order, for every other call."))
    return "\n\n".join([*blocks, *map(_rule, closing)]) + "\n"


def _comment(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _evidence(region: Region) -> str:
    lines = []
    for point in region.wins[:_MOST_QUOTED]:
        ratio = gain(point, region.backend)
        verdict = (
            f"{ratio:.2f}x the speed of {point.default}"
            if ratio < math.inf
            else f"where {point.default} failed or was wrong"
        )
        # A workload's name is a user's text, and must not end the comment.
        name = json.dumps(point.workload).strip('"') + (" in training" if point.training else "")
        lines.append(f"# {name}: {point.times[region.backend]:.1f} us, {verdict}")
    if len(region.wins) > _MOST_QUOTED:
        lines.append(f"# and {len(region.wins) - _MOST_QUOTED} more")
    return "\n".join(lines)


def _rule(rule: Rule) -> str:
    lines = ["[[rules]]", f"name = {json.dumps(rule.name)}"]
    for name, field in type(rule.when).model_fields.items():
        if text := _value(getattr(rule.when, name)):
            lines.append(f"when.{field.alias or name} = {text}")
    return "\n".join([*lines, f"prefer = {_value(rule.prefer)}"])


def _value(value: Range | tuple[str, ...] | str | None) -> str | None:
    """Return TOML for a part of a rule, or None for one that restricts nothing."""
    if isinstance(value, Range):
        if value.min == value.max:
            return str(value.min)
        bounds = [f"{name} = {bound}" for name, bound in (("min", value.min), ("max", value.max)) if bound]
        return f"{{ {', '.join(bounds)} }}" if bounds else None
    text = json.dumps(value) if value else None
    if text and len(text) > _WIDTH - len("when.features = "):
        return f"[\n{textwrap.indent(textwrap.fill(text[1:-1] + ',', _WIDTH - 4), '    ')}\n]"
    return text
