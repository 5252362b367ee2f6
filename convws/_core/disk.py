"""A disk cache for compiled kernels that cannot serve stale or torn code.

Numba's own cache hashes only a function's own file, shares an unlocked index between variants and
raises on a damaged or unwritable file. Here each variant is one checksummed file, named by a hash
of everything that shapes its code and written by atomic rename; any failure is a miss.
Entries are code, so a file or a folder that another user could have written is not used.
"""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """Where kernels are kept. Never a shared temporary folder, since entries are code."""
    if chosen := os.environ.get("CONVWS_CACHE_DIR"):
        return Path(chosen)
    for variable in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        if parent := os.environ.get(variable):
            return Path(parent, "convws")
    try:
        return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "convws"
    except RuntimeError:
        return None


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user and root can write it. Windows has no such bits."""
    return os.name == "nt" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def is_shared() -> bool:
    """Whether other users can write the folder."""
    folder = cache_folder()
    return folder is not None and os.path.isdir(folder) and not _is_private(folder.stat())


def is_writable() -> bool:
    if (folder := cache_folder()) is None or is_shared():
        return False
    folder = folder.absolute()
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def read(key: object) -> bytes | None:
    with contextlib.suppress(OSError):
        with open(path := _path(key), "rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
        if stored[:_DIGEST_BYTES] == _checksum(path, entry := stored[_DIGEST_BYTES:]):
            return entry
    return None


def write(key: object, entry: bytes) -> None:
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            draft.touch(mode=0o644, exist_ok=False)
            draft.write_bytes(_checksum(path, entry) + entry)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _path(key: object) -> Path:
    if (folder := cache_folder()) is None or is_shared():
        raise OSError("kernels are not cached")
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"


def _checksum(path: Path, entry: bytes) -> bytes:
    """Hash the entry with its name, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + entry).digest()
