"""Asking an HTTP port."""

import base64
import http.client
from contextlib import closing
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def get(address, path, token=None, *, method="GET", headers=(), context=None):
    headers = dict(headers) | ({} if token is None else {"Authorization": f"Bearer {token}"})
    if context is None:
        connection = http.client.HTTPConnection(address, timeout=20)
    else:
        connection = http.client.HTTPSConnection(address, timeout=20, context=context)
    with closing(connection):
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"me:{password}".encode()).decode()}
