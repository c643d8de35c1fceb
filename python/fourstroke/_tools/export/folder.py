"""An exported project's folder. Its export.json lists what was written, so that nothing else is ever overwritten."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_MANIFEST = "export.json"
_VERSION = 1


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_files(folder: Path) -> set[Path]:
    """What an earlier export has written there. Refuses a folder that holds other work, or changes to ours."""
    if not folder.is_dir() or not any(folder.iterdir()):
        return set()
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        digests = dict(manifest["sha256"]) if manifest["version"] == _VERSION else {}
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        digests = {}
    if not digests:
        raise ValueError(f"{folder} is not empty, and has no readable {_MANIFEST} of ours; expected a new folder")
    present = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    own = {name: path for name, path in present.items() if name in digests}
    for name, path in own.items():
        if _digest(path) != digests[name]:
            raise ValueError(f"{path} has been changed since it was exported; delete it, or export to a new folder")
    return {*own.values(), folder / _MANIFEST}


@contextlib.contextmanager
def replacing(folder: Path, exported_by: str) -> Iterator[Path]:
    """A scratch folder whose files take the place of the earlier export's if the block succeeds."""
    old = _own_files(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OSError(f"cannot write {folder}: {nearest} is no folder that can be written")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as temporary:
        scratch = Path(temporary)
        yield scratch
        names = sorted(path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file())
        for name in names:
            if (folder / name).exists() and folder / name not in old:
                raise ValueError(f"{folder / name} is not from the earlier export; move it, or export to a new folder")
        digests = {name: _digest(scratch / name) for name in names}
        manifest = {"version": _VERSION, "exported_by": exported_by, "sha256": digests}
        (scratch / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for path in old - {folder / _MANIFEST}:
            path.unlink()
        for name in (_MANIFEST, *names):
            (scratch / name).replace(folder / name)
