import fcntl
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.host import CURRENT_USER, create_public_directory
from support.installation import ROOT, Installation
from support.services import Webhook
from support.services_mail import Relay
from support.sink import Sink


@pytest.fixture(scope="session")
def binary():
    directory = create_public_directory()
    yield shutil.copy(os.environ.get("JOBHERALD_BINARY", ROOT / "target/debug/jobherald"), directory / "jobherald")
    shutil.rmtree(directory)


@pytest.fixture
def directory():
    directory = create_public_directory()
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def create_installation(binary, directory):
    """Returns a factory for additional installations: `create_installation("name", user=None)`."""
    installations = []

    def create(name, user=None):
        installations.append(Installation(binary, directory / name, user))
        return installations[-1]

    yield create
    for installation in installations:
        installation.close()


@pytest.fixture
def installation(create_installation):
    return create_installation("main")


@pytest.fixture
def start_mock():
    """Returns a factory: `start_mock(Slack)`. Teardown asserts that no mock recorded a protocol violation."""
    mocks = []

    def start(mock_type, **options):
        mocks.append(mock_type(**options))
        return mocks[-1]

    yield start
    for service in mocks:
        service.close()
    assert [violation for service in mocks for violation in service.violations] == []


@pytest.fixture
def hook(start_mock):
    return start_mock(Webhook)


@pytest.fixture
def sink(start_mock):
    return start_mock(Sink)


@pytest.fixture
def relay(start_mock):
    return start_mock(Relay)


@pytest.fixture
def address():
    """Reserves a port. SO_REUSEADDR lets the watcher bind it too."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


@pytest.fixture(scope="session")
def users():
    """Creates the local users alice, bob and carol. Only for tests marked `root`."""
    with open(Path(tempfile.gettempdir()) / "jobherald-test-users.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        existing_users = {account.pw_name for account in pwd.getpwall()}
        for name in sorted({"alice", "bob", "carol"} - existing_users):
            subprocess.run(["useradd", "--create-home", "--user-group", name], check=True)


@pytest.fixture(params=["current user", pytest.param("other user", marks=pytest.mark.root)])
def subscriber(request):
    """Runs a test with the watcher's own user as the subscriber and, as root, with another user."""
    if request.param == "current user":
        return CURRENT_USER
    request.getfixturevalue("users")
    return "alice"
