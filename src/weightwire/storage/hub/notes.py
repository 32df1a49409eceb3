"""Asking an outside service once for the whole fleet, through notes at the coordinator."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from weightwire.documents import parse_json
from weightwire.errors import Unauthorized, Unavailable, WeightwireError
from weightwire.protocol.coordinator_pb2 import ConsultReply, ConsultRequest, PostRequest
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.names import MAX_NOTE_BYTES

log = logging.getLogger(__name__)

Note = dict[str, Any]


class SharedNotes:
    """With no coordinator, or one that does not answer, it is always our turn."""

    def __init__(self, directory: DirectoryClient | None, patience: float) -> None:
        self._directory, self._patience = directory, patience

    def settle(
        self,
        topic: Sequence[str],
        ask: Callable[[Note | None], Note],
        will_do: Callable[[Note, bool], bool],
    ) -> Note:
        """Somebody else's note if it `will_do`, or else the answer that `ask` gets.

        Both see the last note. `will_do` is also told whether that is *fresh*: whether its asking
        began after this call did, so that it is as true as an answer of our own. A note that will
        do without that must be one that cannot go out of date.
        """
        request = ConsultRequest(topic=topic, asker_id=uuid.uuid4().hex)
        deadline = time.monotonic() + self._patience
        while True:
            reply = self._consult(request, deadline - time.monotonic())
            note = _decode(reply.text)
            post = PostRequest(
                topic=topic, asker_id=request.asker_id, began=reply.turn or reply.since
            )
            if note is not None and will_do(note, reply.fresh):
                if reply.turn:  # Others wait for its end. As our answer, the note frees them all.
                    post.text = reply.text
                    self._post(post)
                return note
            if reply.fresh or reply.failed or reply.turn or time.monotonic() >= deadline:
                break
            request.since = reply.since
        try:
            answer = ask(note)
            post.text = _encode(answer)
            return answer
        finally:
            self._post(post)

    def last(self, topic: Sequence[str]) -> Note | None:
        request = ConsultRequest(topic=topic, asker_id=uuid.uuid4().hex)
        return _decode(self._consult(request, 0).text)

    def offer(self, topic: Sequence[str], note: Note) -> None:
        """What a cache remembers, which counts only while there is no other note."""
        self._post(PostRequest(topic=topic, asker_id=uuid.uuid4().hex, text=_encode(note)))

    def _consult(self, request: ConsultRequest, wait: float) -> ConsultReply:
        if self._directory is not None:
            try:
                return self._directory.consult(request, wait if request.since else 0)
            except (Unavailable, Unauthorized) as error:  # Whoever next looks for peers says so.
                log.debug("No notes: %s", error)
                self._directory = None
        return ConsultReply(failed=True)

    def _post(self, request: PostRequest) -> None:
        if self._directory is not None:
            try:
                self._directory.post(request)
            except WeightwireError as error:  # Our turn ends by itself.
                log.debug("Could not leave a note: %s", error)


def _encode(note: Note) -> bytes:
    text = json.dumps(note, separators=(",", ":")).encode()
    return text if len(text) <= MAX_NOTE_BYTES else b""


def _decode(text: bytes) -> Note | None:
    try:
        note = parse_json(text)
    except ValueError:
        return None
    return note if isinstance(note, dict) else None
