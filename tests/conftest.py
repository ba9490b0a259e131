import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of reference checkpoints, verdicts and data sets, which the project does not ship."""
    if not os.environ.get("SPG_SHARED_DIR"):
        pytest.skip("SPG_SHARED_DIR is not set, so the reference files are not at hand")
    return Path(os.environ["SPG_SHARED_DIR"]).resolve()
