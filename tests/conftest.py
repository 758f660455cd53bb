import os
import tempfile

import pytest

from tensorweld.runtime.threads import resolve_threads


def pytest_configure(config):
    """From collection on, tests neither see the user's settings nor touch the user's kernel cache."""
    patch, cache = pytest.MonkeyPatch(), tempfile.TemporaryDirectory(prefix="tensorweld-tests-")
    config.add_cleanup(patch.undo)
    config.add_cleanup(cache.cleanup)
    for name in [name for name in os.environ if name.startswith("TENSORWELD_")]:
        patch.delenv(name)
    patch.setenv("TENSORWELD_CACHE_DIR", cache.name)
    # A test that asks for 7 threads gets them on 2 cores too.
    patch.setattr("tensorweld.link.driver.team_size", resolve_threads)


@pytest.fixture
def eager_sharing(monkeypatch):
    """Cuts even tiny kernels into many tasks, and has the threads share them all."""
    monkeypatch.setattr("tensorweld.backends.cpu.nest_schedules._TASK", 4)
    monkeypatch.setattr("tensorweld.link.driver_tables.WORK_PER_THREAD", 1)
    monkeypatch.setattr("tensorweld.link.driver_tables.WORK_PER_RUN", 1)
    monkeypatch.setattr("tensorweld.link.streams.WORK_PER_THREAD", 1)
    monkeypatch.setattr("tensorweld.link.driver_tables.WORK_TO_WAKE", 1)
