import pytest

from standin import children


@pytest.fixture(scope="package", autouse=True)
def fork_server():
    yield
    children.stop_server()
