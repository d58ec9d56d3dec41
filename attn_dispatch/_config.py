"""The settings, and how they are read from a TOML file, the environment and keyword arguments."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from . import _registry
from ._errors import ConfigError, unknown_word
from ._rules import Architecture, BackendNames, Rule, reject_unknown_keys, word_among

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ENV_PREFIX = "ATTN_DISPATCH_"
FILE_VARIABLE = ENV_PREFIX + "CONFIG"
FORMAT_VERSION = 1

_BOOLEAN_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n")
_Flag = Annotated[bool, BeforeValidator(word_among("truth value", _BOOLEAN_WORDS))]
_Choice = Annotated[str, AfterValidator(lambda name: _registry.known_name(name, also=("auto",)))]
_OnError = Annotated[
    Literal["fallback", "raise"], BeforeValidator(word_among("value", ("fallback", "raise")))
]
_Log = Annotated[
    Literal["off", "info", "debug"], BeforeValidator(word_among("level", ("off", "info", "debug")))
]


def _list_of_rules(value: object) -> object:
    try:
        rules = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"expected JSON, or name a TOML file in {FILE_VARIABLE} ({error})") from None
    if isinstance(rules, dict):
        raise ValueError("expected a list of rules, got one rule (in TOML, head each with [[rules]])")
    return rules


def _expanded(path: object) -> object:
    if not isinstance(path, (str, Path)):
        return path
    if not str(path).strip():
        raise ValueError("expected a path, got an empty string")
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute()


_Rules = Annotated[tuple[Rule, ...], BeforeValidator(_list_of_rules)]
_Folder = Annotated[Path, BeforeValidator(_expanded)]


class Config(BaseSettings):
    """The settings. get_config() returns those in force, and configure() changes them."""

    model_config = SettingsConfigDict(frozen=True, env_prefix=ENV_PREFIX, enable_decoding=False)

    backend: _Choice = "auto"
    priority: BackendNames = ()
    disable: BackendNames = ()
    no_flash_attn: _Flag = False
    rules: _Rules = ()
    deterministic: _Flag = False
    on_error: _OnError = "fallback"
    arch: Architecture | None = None
    check_inputs: _Flag = False
    log: _Log = "off"
    cache_dir: _Folder = Field(default_factory=lambda: platformdirs.user_cache_path("attn_dispatch", False))

    @model_validator(mode="before")
    @classmethod
    def _known_settings(cls, data: Any) -> Any:
        return reject_unknown_keys(cls, data, "setting")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # load_config() applies the sources one at a time, so that an error can name its source.
        return (init_settings,)


def overlay(base: Config, values: Mapping[str, Any], source: Callable[[str], str]) -> Config:
    """Return `base` with `values` on top. `source` words where a setting, given its name, came from."""
    try:
        # Checked here too, since BaseSettings gives some keyword arguments a meaning of its own.
        layer = Config(**reject_unknown_keys(Config, dict(values), "setting"))
    except ValidationError as error:
        first = error.errors()[0]
        setting, *path = first["loc"]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        cause = first.get("ctx", {}).get("error") or f"{first['msg']}, got {first['input']!r}"
        raise ConfigError(f"{source(str(setting))}{place}: {cause}") from None
    except ValueError as error:
        raise ConfigError(f"{source('').rstrip(': ')}: {error}") from None
    return base.model_copy(update={name: getattr(layer, name) for name in values})


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path} as UTF-8 TOML: {error}") from None


def load_config() -> Config:
    """Read the defaults, then the file, then the variables."""
    config = Config()
    if file := os.environ.get(FILE_VARIABLE, "").strip():
        path = Path(os.path.expanduser(file))
        try:
            values = read_toml(path)
        except ConfigError as error:
            raise ConfigError(f"{FILE_VARIABLE}: {error}") from None
        if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ConfigError(f"{path}: format_version is {version!r}; this release reads {FORMAT_VERSION}")
        config = overlay(config, values, lambda name: f"{path}: {name}")
    return overlay(config, _environment(), lambda name: ENV_PREFIX + name.upper())


def _environment() -> dict[str, str]:
    settings = [*Config.model_fields, "config"]
    for variable, value in os.environ.items():
        name = variable[len(ENV_PREFIX) :]
        if variable.upper().startswith(ENV_PREFIX) and value.strip() and name.lower() not in settings:
            raise ConfigError(f"{variable}: {unknown_word('setting', name, settings)}")
    return {name: text.strip() for name, text in EnvSettingsSource(Config)().items() if text.strip()}
