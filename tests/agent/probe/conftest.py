import pytest

from support.probes import find_python, heavy


@pytest.fixture(params=["ours", *heavy("3.7", "3.12", "3.13", "3.14")])
def python(request):
    return find_python(request.param)
