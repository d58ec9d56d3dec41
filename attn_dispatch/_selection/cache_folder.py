"""The default of the `cache_dir` setting."""

import contextlib
import os
import stat
from pathlib import Path

import platformdirs


def default_cache_dir() -> Path:
    """Return the user's cache folder or, for a user with no home, a private temporary one."""
    # Without a home, newer releases of platformdirs raise, and older ones leave "~" in the path.
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("attn_dispatch", False)).is_absolute():
            return folder
    # tempfile.gettempdir() would settle for the working folder.
    temporary = os.environ.get("TMPDIR", "")
    folder = Path(temporary if os.path.isabs(temporary) else "/tmp") / f"attn_dispatch-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        # The cache holds code that we run, and another user may have made this folder first.
        found = folder.lstat()
        others_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not others_write:
            return folder
    # Nothing can be stored under this path, so each process compiles for itself, after one warning.
    return Path(os.devnull) / "attn_dispatch"
