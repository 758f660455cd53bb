"""How many threads a call may use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

from tensorweld.errors import OptionError

MOST_THREADS = 1024


def resolve_threads(threads: int | None = None) -> int:
    """`threads` if it is given, else TENSORWELD_THREADS, else the processors that this process may use."""
    if threads is not None:
        return _checked(threads, "threads")
    if text := os.environ.get("TENSORWELD_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() and len(text) < 20 else text, "TENSORWELD_THREADS")
    return available_processors()


def _checked(threads: object, name: str) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MOST_THREADS:
        raise OptionError(
            f"{name} is {threads!r}. Give a whole number from 1 to {MOST_THREADS}, or leave it out to use every core."
        )
    return int(threads)


def team_size(threads: int | None) -> int:
    """How many threads share one call. Any beyond the cores that they may run on would only take turns."""
    return min(resolve_threads(threads), _allowed_cores())


def available_processors() -> int:
    return min(_allowed_cores(), cgroup_processors())


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def cgroup_processors(root: Path = Path("/")) -> int:
    """The tightest CPU quota on this process's control group and those above it, in whole processors."""
    limit = MOST_THREADS
    for files in _quota_files(root):
        # A file is missing where its controller is off, and holds "max" or -1 where there is no quota.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                # Rounded up, the threads would spend the quota early and all be stopped for the rest of each period.
                limit = min(limit, max(1, quota // period))
    return limit


def _quota_files(root: Path) -> Iterator[list[Path]]:
    listing = root / "proc/self/cgroup"
    for line in os.fsdecode(listing.read_bytes()).splitlines() if os.access(listing, os.R_OK) else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
            if not controllers:
                yield [folder / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]
