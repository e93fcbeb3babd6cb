import os
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def _servers_find_the_test_plugins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "testing"), prepend=os.pathsep)
        yield
