"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block succeeds. Enter it before the work, to fail early."""
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(f"cannot write {path}: it is {'read-only' if target.is_file() else 'not a regular file'}")
    scratch = target.with_name(f".{secrets.token_hex(8)}{path.suffix}")
    with contextlib.ExitStack() as stack:
        try:
            scratch.touch(exist_ok=False)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from None
        stack.callback(scratch.unlink, missing_ok=True)
        mode = (target if target.exists() else scratch).stat().st_mode
        scratch.unlink()  # It was only a trial. If the work is killed outright, nothing stays.
        yield scratch
        with scratch.open("rb+") as written:  # Windows flushes only a file that is open for writing.
            os.fsync(written.fileno())
        scratch.chmod(mode)  # A writer may have put a private file of its own in the scratch file's place.
        scratch.replace(target)
