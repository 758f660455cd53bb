"""The kernel cache on disk. Any fault in it is a miss or a skipped write, never an error."""

from __future__ import annotations

import json
import os
import re
import stat
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs
import xxhash

_LONGEST_STEM = 160

_counts: Counter[str] = Counter()
_counts_lock = threading.Lock()
os.register_at_fork(
    before=_counts_lock.acquire, after_in_parent=_counts_lock.release, after_in_child=_counts_lock.release
)


@dataclass(frozen=True)
class Stats:
    """This process's counts of kernels: `compiled` by LLVM, and `cache_hits` read from the cache instead."""

    compiled: int
    cache_hits: int


def stats() -> Stats:
    """How many kernels this process has compiled, and how many it found in the cache."""
    return Stats(_counts["compiled"], _counts["cache_hits"])


@cache
def source_digest() -> str:
    """A hash of tensorweld's own source and of LLVM's version, for use in every key."""
    package = Path(__file__).parents[1]
    digest = xxhash.xxh3_128(repr(llvm.llvm_version_info).encode())
    for path in sorted(package.rglob("*.py")):
        source = path.read_bytes()
        digest.update(f"{path.relative_to(package)}:{len(source)}:".encode() + source)
    return digest.hexdigest()


def cache_root() -> Path:
    return Path(os.path.expanduser(os.environ.get("TENSORWELD_CACHE_DIR") or platformdirs.user_cache_dir("tensorweld")))


class KernelCache:
    """Object code by name. The name must hold a hash of all that the code depends on.

    `counted=False` keeps code that is no kernel out of `stats()`.
    """

    def __init__(self, *, counted: bool = True, folder: str = "kernel_meta") -> None:
        self.folder = cache_root() / folder
        self._counted = counted

    def load(self, name: str) -> bytes | None:
        return (self.load_all([name]) or {}).get(name)

    def load_all(self, names: Sequence[str]) -> dict[str, bytes] | None:
        """All of them, or nothing."""
        found = {name: code for name in names if (code := self._checked(name)) is not None}
        if len(found) < len(names):
            return None
        self._count("cache_hits", len(found))
        return found

    def _checked(self, name: str) -> bytes | None:
        try:
            record = json.loads(_read(self._path(name, "json")))
            code = _read(self._path(name, "o"))
        except (OSError, ValueError, RecursionError):
            return None
        if not isinstance(record, dict) or record.get("checksum") != _checksum(name, code):
            return None
        return code

    def store(self, name: str, code: bytes, description: str, record: Mapping[str, object]) -> None:
        self._count("compiled")
        text = json.dumps({**record, "name": name, "checksum": _checksum(name, code)}, indent=1, default=str)
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write(self._path(name, "txt"), description.encode(errors="backslashreplace"))
            _write(self._path(name, "o"), code)
            _write(self._path(name, "json"), text.encode())

    def _path(self, name: str, extension: str) -> Path:
        # A name may hold a user's text, which must not decide where the file goes.
        stem = re.sub(r"[^A-Za-z0-9_]", "_", name)
        if stem != name or len(stem) > _LONGEST_STEM:
            stem = f"{stem[:_LONGEST_STEM]}-{_checksum(name, b'')}"
        return self.folder / f"{stem}.{extension}"

    def _count(self, event: str, count: int = 1) -> None:
        with _counts_lock:
            _counts[event] += self._counted * count


def _checksum(name: str, code: bytes) -> str:
    """It covers the name, so that a whole entry under another name is a miss too."""
    return xxhash.xxh3_128_hexdigest(ascii(name).encode() + code)


def _read(path: Path) -> bytes:
    # Without O_NONBLOCK, opening a pipe would wait for ever.
    with open(path, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"{path} may have been written by somebody else, and its code would be run")
        return file.read()


def _write(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
