"""Containers often run as a user with no HOME and no account entry."""

import os
from pathlib import Path

import platformdirs
import pytest
import torch

from attn_dispatch import attention, get_config
from attn_dispatch.backends.jit import cache

pwd = pytest.importorskip("pwd")


@pytest.fixture(autouse=True)
def shared(fresh, tmp_path, monkeypatch):
    """Return the temporary folder, and check that the working one stays empty."""

    def no_entry(uid):
        raise KeyError(uid)

    for name in ("shared", "working"):
        (tmp_path / name).mkdir()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_entry)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "shared"))
    monkeypatch.chdir(tmp_path / "working")
    yield tmp_path / "shared"
    assert not list((tmp_path / "working").iterdir())


@pytest.mark.parametrize("old_platformdirs", [False, True])
def test_calls_work_and_kernels_are_kept_in_private(shared, monkeypatch, old_platformdirs):
    if old_platformdirs:
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_: Path("~/.cache/attn_dispatch"))
    assert attention(*torch.ones(3, 1, 1, 2, 8)).sum() == 16
    folder = get_config().cache_dir
    cache.write(path := folder / "kernels" / "a.bin", b"code")
    assert (cache.read(path), folder.parent, folder.stat().st_mode & 0o777) == (b"code", shared, 0o700)


@pytest.mark.parametrize("fault", ["another user's", "open to all", "a link", "no temporary folder"])
def test_a_folder_that_others_can_write_is_not_used(shared, monkeypatch, fault):
    if fault == "another user's":
        monkeypatch.setattr(os, "getuid", lambda uid=os.getuid(): uid + 1)  # noqa: B008
    folder = shared / f"attn_dispatch-{os.getuid()}"
    if fault == "no temporary folder":
        shared.rmdir()
    elif fault == "a link":
        folder.symlink_to(shared)
    else:
        folder.mkdir()
        folder.chmod(0o777 if fault == "open to all" else 0o700)
    path = get_config().cache_dir / "kernels" / "a.bin"
    with pytest.warns(RuntimeWarning, match="ATTN_DISPATCH_CACHE_DIR"):
        cache.write(path, b"code")
    assert cache.read(path) is None
