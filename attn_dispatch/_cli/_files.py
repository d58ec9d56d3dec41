"""Files that commands write."""

import os
import tempfile
import uuid
from pathlib import Path

from .._errors import InputError


def writable(option: str, given: Path) -> Path:
    """Return the file's real path. Called before a long run, so that a bad one fails at once."""
    path = Path(os.path.realpath(os.path.expanduser(given)))
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{option}: {given} is not a regular file")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{option}: can't write {given} ({error.strerror})") from None
    return path


def write_whole(path: Path, content: bytes) -> None:
    """Leave the old file or the new one, whenever the process stops."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        os.replace(temporary, path)
    except OSError as error:
        raise InputError(f"can't write {path} ({error.strerror})") from None
    finally:
        temporary.unlink(missing_ok=True)
