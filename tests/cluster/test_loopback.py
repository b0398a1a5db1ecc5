"""Connections that need a secret, each to a server that the test has started."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import answer_challenge, deliver_challenge

import pytest

from leaks import nothing_left_behind
from manyfit.cluster.loopback import LoopbackServer, SocketConnection


@pytest.fixture
def handled():
    return []


@pytest.fixture
def echo(handled):
    def handle(connection):
        handled.append(connection.socket.getsockname()[0])
        connection.send_bytes(connection.recv_bytes())

    with (
        nothing_left_behind(),
        contextlib.closing(LoopbackServer(handle, "manyfit-echo")) as server,
    ):
        yield server.endpoint


def echoed(endpoint, data):
    with SocketConnection.to(endpoint.port) as connection:
        connection.authenticate(endpoint.secret)
        connection.send_bytes(data)
        return connection.recv_bytes()


@pytest.mark.parametrize("size", [0, 1, 2**23 + 1])
def test_a_message_arrives_whole(echo, handled, size):
    data = os.urandom(size)
    assert echoed(echo, data) == data
    assert handled == ["127.0.0.1"]


def test_a_silent_client_holds_up_nobody(echo):
    with SocketConnection.to(echo.port):
        assert echoed(echo, b"next") == b"next"


def test_a_client_without_the_secret_is_never_handled(echo, handled):
    with SocketConnection.to(echo.port) as connection, pytest.raises(ConnectionRefusedError):
        connection.authenticate(bytes(32))
    for nonsense in (b"\0\0\0\4" + pickle.dumps(None), b"\xff\xff\xff\xf0", b"\x7f\xff\xff\xff"):
        with SocketConnection.to(echo.port) as connection, contextlib.suppress(ConnectionError):
            connection.write(nonsense)
            while connection.socket.recv(1024):
                pass
    assert not handled


def test_a_server_that_has_only_a_clients_proof_is_refused():
    """Whatever takes the port of a server that has ended can get that from any other client."""
    secret = os.urandom(32)

    def pose(listener):
        with SocketConnection(listener.accept()[0]) as connection:
            deliver_challenge(connection, secret + b"client")
            with contextlib.suppress(Exception):
                answer_challenge(connection, secret + b"client")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=pose, args=(listener,))).start()
        with pytest.raises(ConnectionRefusedError):
            SocketConnection.to(listener.getsockname()[1]).authenticate(secret)
        thread.join()


SEND_TO_A_CLOSED_PEER = """
import signal, socket, time
from manyfit.cluster.loopback import LoopbackServer, SocketConnection
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
socket.setdefaulttimeout(0.001)
server = LoopbackServer(lambda connection: (time.sleep(0.05), connection.send("late")), "server")
connection = SocketConnection.to(server.endpoint.port)
connection.authenticate(server.endpoint.secret)
print(connection.recv())
while True:
    try:
        connection.send("anyone?")
    except BrokenPipeError:
        break
    except ConnectionResetError:
        pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs SIGPIPE and MSG_NOSIGNAL")
def test_a_scripts_default_timeout_and_fatal_sigpipe_do_no_harm():
    command = [sys.executable, "-c", SEND_TO_A_CLOSED_PEER]
    assert subprocess.check_output(command, text=True, timeout=60) == "late\n"
