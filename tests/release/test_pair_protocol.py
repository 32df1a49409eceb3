"""Today's `--peer` against 0.1.0's `--listen`, and the other way round."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release.recorded import pair
from tests.release.recorded.common import GREETING, framed, frames_in, load, next_frame, proof
from tests.release.recorded.sockets import answering, said_by
from tests.support.waiting import eventually, free_port
from weightwire.addresses import Address
from weightwire.cli.pair.link import PairError

LEADER, FOLLOWER = (said_by(who, load("pair")) for who in ("dialler", "listener"))
_PROOF_END = GREETING.size + 32


def gist(body):
    """Without a host's own facts, or the coordinator's port."""
    message = json.loads(body)
    return list(map(type, message)) if message[0] in ("hello", "coordinator") else message


def messages(said):
    return [body for body in frames_in(said[_PROOF_END:]) if gist(body) != ["pulse"]]


def hear(stream):
    while (message := gist(next_frame(stream))) == ["pulse"]:
        pass
    return message


def meet(sock, stream, ours, role, other):
    """Plays the recorded greeting, and exchanges proofs for today's nonce."""
    sock.sendall(ours[: GREETING.size])
    heard = stream.read(GREETING.size)
    assert heard[:8] == ours[:8]
    nonces = [ours[8 : GREETING.size], heard[8:]][:: 1 if role == b"follower" else -1]
    sock.sendall(proof(role, *nonces))
    assert stream.read(32) == proof(other, *nonces)


def test_the_recorded_proofs_are_those_that_these_tests_make():
    nonces = (said[8 : GREETING.size] for said in (FOLLOWER, LEADER))
    assert LEADER[GREETING.size : _PROOF_END] == proof(b"leader", *nonces)


def test_todays_leader_leads_the_released_follower():
    def play(sock, stream):
        meet(sock, stream, FOLLOWER, b"follower", b"leader")
        hello, coordinator, *answers = map(framed, messages(FOLLOWER))
        sock.sendall(hello + coordinator)
        for expected in map(gist, messages(LEADER)):
            assert hear(stream) == expected
            if expected[0] == "call":
                sock.sendall(answers.pop(0))

    listener = socket.create_server(("127.0.0.1", 0))
    with answering(listener, play):
        pair.lead(Address(*listener.getsockname()))


def test_todays_follower_follows_the_released_leader():
    def dial():
        sock = socket.socket()
        return sock if sock.connect_ex(address) == 0 else sock.close()

    address, answers = Address("127.0.0.1", free_port()), list(map(gist, messages(FOLLOWER)))
    with ThreadPoolExecutor() as pool:
        following = pool.submit(pair.follow, address)
        with eventually(dial) as sock, sock.makefile("rb") as stream:
            meet(sock, stream, LEADER, b"leader", b"follower")
            for body in messages(LEADER):
                sock.sendall(framed(body))
                for _ in range({"hello": 2, "call": 1}.get(json.loads(body)[0], 0)):
                    assert hear(stream) == answers.pop(0)
            sock.shutdown(socket.SHUT_WR)
            assert (following.result(), answers) == (pair.RESULTS, [])


def test_a_later_follower_is_refused():
    def play(sock, stream):
        sock.sendall(GREETING.pack(b"WWPR", 2, bytes(16)))
        assert len(stream.read()) == GREETING.size

    listener = socket.create_server(("127.0.0.1", 0))
    with answering(listener, play), pytest.raises(PairError, match=r"version 2.*the same version"):
        pair.lead(Address(*listener.getsockname()))
