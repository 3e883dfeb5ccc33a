from datetime import UTC, datetime

import pytest

from support.chat import SERVICE_OPTIONS, ChatUser, configure_bot, start_connected_watcher
from support.host import Clock
from support.scripted_slurm import use_slurm


@pytest.fixture(params=SERVICE_OPTIONS, ids=lambda service_type: service_type.__name__)
def service_type(request):
    """A test for one service overrides this with `parametrize`."""
    return request.param


@pytest.fixture
def service(start_mock, service_type):
    return start_mock(service_type, **SERVICE_OPTIONS[service_type])


@pytest.fixture
def clock(installation):
    """Must precede `watcher` in a test's parameters."""
    return Clock(installation, datetime.now(UTC).isoformat())


@pytest.fixture
def slurm(installation):
    return use_slurm(installation)


@pytest.fixture
def watcher(installation, service, slurm):
    return start_connected_watcher(configure_bot(installation, service), service)


@pytest.fixture
def owner(installation, service, watcher):
    """A chat account that is linked to the user who runs the tests."""
    return ChatUser(service, "alice").link_account(installation)


@pytest.fixture
def unlinked_user(service):
    return ChatUser(service, "bob")
