"""What may listen on the scheduler's port: a scheduler that waits, one that is frozen, or another program."""

import contextlib
import json
import socket
import sys
import threading
from pathlib import Path

import pytest

from support.launch import BIN, run

#: ZeroMQ's handshake, as a socket of the wrong type gives it.
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL".ljust(55, b"\0")
READY_OF_A_PUBLISHER = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"


def says(words):
    def answer(connection):
        connection.sendall(words)
        while connection.recv(4096):
            pass

    return answer


def echoes(connection):
    for words in iter(lambda: connection.recv(4096), b""):
        connection.sendall(words)


def floods(connection):
    while True:
        connection.sendall(bytes(range(256)))


OTHER_PROGRAMS = {
    "is silent": says(b""),
    "closes at once": lambda connection: None,
    "speaks another protocol": says(b"SSH-2.0-OpenSSH_9.2\r\n"),
    "echoes": echoes,
    "never stops sending": floods,
    "stops in mid-handshake": says(GREETING),
    "is another kind of ZeroMQ socket": says(GREETING + READY_OF_A_PUBLISHER),
}


@contextlib.contextmanager
def listening(answer):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
                    answer(connection)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join(30)


def job(port):
    addresses = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NODE_HOST": "127.0.0.1", "DMLC_PS_ROOT_PORT": port}
    return {"DMLC_NUM_WORKER": 1, "DMLC_NUM_SERVER": 2, "BYTEPS_FORCE_DISTRIBUTED": 1, **addresses}


def last_words_of_a_server(port):
    env = {**job(port), "DMLC_ROLE": "server", "BYTEPS_CONNECT_TIMEOUT": 1}
    outcome = run([BIN / "bpslaunch"], env=env, check=False, timeout=60)
    assert outcome.returncode == 1
    assert f"scheduler at 127.0.0.1:{port} did not answer within 1 s (BYTEPS_CONNECT_TIMEOUT)" in outcome.stdout
    return outcome.stdout


@pytest.mark.parametrize("program", OTHER_PROGRAMS)
def test_a_server_gives_up_on_a_program_that(program):
    with listening(OTHER_PROGRAMS[program]) as port:
        assert "frozen or another program has that port" in last_words_of_a_server(port)


def test_a_server_gives_up_on_a_port_that_refuses():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "another program" not in last_words_of_a_server(closed.getsockname()[1])


def statuses_after(story):
    output = run([sys.executable, Path(__file__).with_name("slow_start.py"), story], env=job(0), timeout=200).stdout
    return json.loads(output.partition("statuses: ")[2].splitlines()[0]), output


def test_a_scheduler_that_comes_late_and_then_waits_for_a_slow_worker_is_not_silent():
    statuses, output = statuses_after("slow_nodes")
    assert statuses == [0, 0, 0, 0], output
    assert "[0.0, 1.0, 2.0]" in output


def test_a_scheduler_that_freezes_while_it_waits_is_silent():
    statuses, output = statuses_after("frozen_scheduler")
    assert statuses == [1]
    assert "did not answer within 2 s (BYTEPS_CONNECT_TIMEOUT)" in output
