import os
import tempfile

import pytest


def pytest_configure(config):
    """From collection on, tests neither see the user's settings nor touch the user's kernel cache."""
    patch, cache = pytest.MonkeyPatch(), tempfile.TemporaryDirectory(prefix="tensorweld-tests-")
    config.add_cleanup(patch.undo)
    config.add_cleanup(cache.cleanup)
    for name in [name for name in os.environ if name.startswith("TENSORWELD_")]:
        patch.delenv(name)
    patch.setenv("TENSORWELD_CACHE_DIR", cache.name)
