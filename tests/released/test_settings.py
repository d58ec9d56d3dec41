import json
from pathlib import Path

import pytest

import attn_dispatch

DATA = Path(__file__).parent / "data"
MEANINGS = {
    f"{path.parent.name}/settings/{name}": settings
    for path in sorted(DATA.glob("*/settings.json"))
    for name, settings in json.loads(path.read_text()).items()
}

pytestmark = pytest.mark.usefixtures("fresh")


def known_part(actual, released):
    """Leave out the keys that were added since."""
    if isinstance(released, dict):
        return {key: known_part(actual[key], value) for key, value in released.items()}
    if isinstance(released, list):
        return [known_part(*pair) for pair in zip(actual, released, strict=True)]
    return actual


@pytest.mark.parametrize("name", MEANINGS)
def test_a_file_means_what_it_did(monkeypatch, name):
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(DATA / name))
    settings = attn_dispatch.get_config().model_dump(mode="json", by_alias=True)
    assert known_part(settings, MEANINGS[name]) == MEANINGS[name]


def test_a_cache_folder_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(DATA / "4e82310" / "settings" / "every_key.toml"))
    assert attn_dispatch.get_config().cache_dir == Path.home() / "kernels"
