import signal

import pytest

from support.cluster import Cluster


def pytest_configure():
    # A shell starts background commands with Ctrl-C ignored, and our children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--refresh", action="store_true", help="rewrite the golden reports")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
