from contextlib import closing

import pytest

from scenewise.transport.socket_factory import SocketFactory


@pytest.fixture
def factory():
    with closing(SocketFactory()) as factory:
        yield factory
