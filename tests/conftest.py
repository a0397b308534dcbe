import os

import pytest


def pytest_configure():
    # A developer's own settings must not steer the services under test.
    for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def _own_runtime_folder(tmp_path_factory):
    """Keeps the tests' secrets and memory claims apart from those of a cluster in use."""
    os.environ["KVRELAY_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))
