import pytest

from tests.compose.engine import running_engine


@pytest.fixture(scope="session")
def docker():
    with running_engine() as client:
        yield client
