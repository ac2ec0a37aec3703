import pytest

from hangwatch_coordinator.service.coordinator import Coordinator
from hangwatch_coordinator.service.settings import Settings
from hangwatch_proto.address import Address
from hangwatch_proto.channel import Endpoint


@pytest.fixture
def endpoint(tmp_path):
    coordinator = Coordinator(Settings(Address("127.0.0.1", 0), tmp_path))
    yield Endpoint(coordinator.address, tmp_path)
    coordinator.stop()
