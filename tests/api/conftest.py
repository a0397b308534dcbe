import pytest

from tests.support.scripted_api import scripted_api


@pytest.fixture(scope="package")
def shared_api():
    with scripted_api() as api:
        yield api


@pytest.fixture
def api(shared_api):
    shared_api.backend.reset()
    return shared_api
