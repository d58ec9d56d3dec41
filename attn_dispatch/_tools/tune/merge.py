"""Puts tuned rules into a settings file. The user's comments and layout stay."""

import sys
from pathlib import Path

import tomlkit
from tomlkit.items import AoT

from ..._contract.device import Device
from ..._contract.errors import ConfigError
from ..._selection.config import FORMAT_VERSION, Config
from ..._selection.limits import MOST_BYTES, read_toml
from ..._selection.rules import Rule
from .rules_file import EVIDENCE, RUN_COMMENT, is_tuned


def is_settings_file(path: Path) -> bool:
    try:
        keys = read_toml(path).keys()
    except ConfigError:
        return False
    return not keys or not keys.isdisjoint({*Config.model_fields, "format_version"})


def merged(old: str, new: str, device: Device) -> str:
    """Return `old` less the device's tuned rules, then `new`. Raise ValueError if more would change."""
    settings = tomlkit.parse(old if old.endswith("\n") else f"{old}\n")
    rules = settings.pop("rules", tomlkit.aot())
    if not isinstance(rules, AoT) or settings.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError("the rules can't be joined")
    # To tomlkit, the comment above a rule is the end of the part before it.
    parts, replaced = [settings.as_string()], [_is_replaced(rule.unwrap(), device) for rule in rules]
    for rule, is_replaced in zip(rules, replaced, strict=True):
        if is_replaced:
            parts[-1] = EVIDENCE.sub("", parts[-1])
            lines = rule.as_string().splitlines(keepends=True)
            parts.append("".join(line for line in lines if line.lstrip()[:1] in ("#", "")).lstrip())
        else:
            parts.append(tomlkit.dumps({"rules": AoT([rule], parsed=True)}))
    kept = RUN_COMMENT.sub("", "".join(parts)).strip()
    if not kept:
        return new
    text = kept + "\n\n" + new.replace(f"format_version = {FORMAT_VERSION}\n\n", "", 1)
    if len(text.encode()) > MOST_BYTES:
        raise ValueError("the joined rules would be too large to read")
    if not all(replaced):
        print("The file's other rules are kept, and come before the new ones.", file=sys.stderr)
    return text


def _is_replaced(rule: object, device: Device) -> bool:
    try:
        return is_tuned(Rule.model_validate(rule), device)
    except ValueError:  # It may name a plug-in that only the user's program registers.
        return False
