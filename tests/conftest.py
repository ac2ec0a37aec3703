import pytest

from support.cluster import Cluster


def pytest_addoption(parser):
    parser.addoption("--refresh", action="store_true", help="rewrite the golden reports")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
