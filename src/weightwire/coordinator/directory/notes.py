"""Notes: what one client has learned from an outside service, so that the others need not ask.

One client at a time has the turn to ask about a topic. A note is *fresh* only for those who came
before its asking began, so waiting for one is as good as asking. Losing them all loses nothing but
the answers for an outage.
"""

from collections.abc import Callable, Sequence

from weightwire.coordinator.directory.watching import watch
from weightwire.coordinator.keys import key_of
from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.errors import InvalidInput
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import MAX_NOTE_BYTES, check_text

_TURN_SECONDS = 5.0  # One that dies or stalls in its turn holds up the others for this long.
_NOTE_SECONDS = 30 * 86400.0
_MAX_TOPIC_PARTS = 8


class Notes:
    def __init__(self, store: Store, tick: Callable[[], int]) -> None:
        self._store, self._tick = store, tick

    def consult(self, request: pb.ConsultRequest) -> pb.ConsultReply:
        note_key, turn_key = _keys(request.topic)
        asker, since = check_text("asker's id", request.asker_id).encode(), request.since

        def look() -> pb.ConsultReply:
            note = self._note(note_key)[1]
            reply = pb.ConsultReply(text=note.text, since=since or self._tick())
            if since:
                reply.fresh, reply.failed = note.began > since, note.failed > since
                if not (reply.fresh or reply.failed) and self._take_turn(turn_key, asker):
                    if (newest := self._note(note_key)[1]) == note:
                        reply.turn = self._tick()
                    else:  # The last turn ended just now.
                        self._store.swap(turn_key, None, None)
                        reply.text = newest.text
                        reply.fresh, reply.failed = newest.began > since, newest.failed > since
            return reply

        def is_news(reply: pb.ConsultReply) -> bool:
            return bool(not since or reply.fresh or reply.failed or reply.turn)

        return watch(self._store, (note_key, turn_key), request.wait_seconds, look, is_news)

    def post(self, request: pb.PostRequest) -> pb.Empty:
        note_key, turn_key = _keys(request.topic)
        if len(request.text) > MAX_NOTE_BYTES:
            raise InvalidInput(f"A note is limited to {MAX_NOTE_BYTES:,} bytes")
        while True:
            revision, note = self._note(note_key)
            if not request.text:
                note.failed = self._tick()
            elif request.began > note.began or not (note.began or note.text == request.text):
                note.text, note.began = request.text, request.began
            else:
                break
            if self._store.swap(note_key, revision, note.SerializeToString(), _NOTE_SECONDS):
                break
        turn = self._store.get(turn_key)
        if turn is not None and turn.value == request.asker_id.encode():
            self._store.swap(turn_key, turn.revision, None)
        return pb.Empty()

    def _take_turn(self, key: str, asker: bytes) -> bool:
        if (turn := self._store.get(key)) is not None:
            return turn.value == asker  # The first reply was lost.
        return self._store.swap(key, ABSENT, asker, _TURN_SECONDS)

    def _note(self, key: str) -> tuple[int, pb.Note]:
        entry = self._store.get(key)
        return (entry.revision, pb.Note.FromString(entry.value)) if entry else (ABSENT, pb.Note())


def _keys(topic: Sequence[str]) -> tuple[str, str]:
    if not 0 < len(topic) <= _MAX_TOPIC_PARTS:
        raise InvalidInput(f"A topic has from 1 to {_MAX_TOPIC_PARTS} parts")
    parts = [check_text("topic", part) for part in topic]
    return key_of("notes", *parts), key_of("turns", *parts)
