import os
from pathlib import Path

import pytest

from atlas import build_atlas
from nnunet_fbp.simulation.phantom import LABELS
from tests.support import bodies

pytest_plugins = ["tests.support.commands"]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["NNUNET_FBP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data():
    """The real CT data, which are not part of the project."""
    folder = Path(os.environ.get("NNUNET_FBP_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("no real CT data: set NNUNET_FBP_DATA")
    return folder


@pytest.fixture(scope="session")
def atlas():
    return build_atlas(map(bodies.torso, range(6)), LABELS)
