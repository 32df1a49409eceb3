"""A directory with no coordinator: whoever answers at the addresses of the `peers` setting.

A name may stand for many addresses, as a headless Service does, and each is asked. An address may
stand for many holders, as a load balancer does, and is then dialled again and again.
"""

import queue
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.errors import InvalidInput, Unauthorized, Unavailable, client_closed, first_few
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.keyring import Keyring
from weightwire.protocol.link import MIN_ATTEMPT_SECONDS
from weightwire.protocol.peer_pb2 import Inventory, Open
from weightwire.settings import Settings
from weightwire.transfer.reading.handshake import is_about_token, run_errand
from weightwire.transfer.serving.offer import Offer
from weightwire.transport.channel import LinkError
from weightwire.transport.tls import Distrusted

_GRACE_SECONDS = 0.05  # For the others to answer, once one has what we want.
_MAX_ADDRESSES = 256
_REPEATS = 8  # A load balancer has shown us everybody once this many in a row are not new.
_MAX_REDIALS = 128
_MAX_DOUBLINGS = 4


class PeerDirectory:
    """Has the methods of `DirectoryClient`, less those for a seat: without an order, no relays."""

    def __init__(self, settings: Settings, offers: Mapping[str, Offer]) -> None:
        self._settings, self._offers = settings, offers
        self.keyring = Keyring(settings)
        self._closed = False

    def secrets_for(self, model: str) -> tuple[str, ...]:
        return self.keyring.tokens()

    def renew_grants(self, model: str) -> None:
        """Only a coordinator has rules."""

    def find(
        self,
        name: pb.Name,
        network: str,
        seen_tag: str,
        wait: float,
        patience: float | None,
        *,
        few: bool = False,
        follower: pb.Follower | None = None,
    ) -> pb.FindReply:
        """The tag lists the holders seen so far. Only another ends the search early."""
        deadline = time.monotonic() + (wait if wait > 0 else MIN_ATTEMPT_SECONDS)
        seen, tokens = set(seen_tag.split()), self.keyring.tokens
        search = _Search(self._settings, tokens, name, seen, deadline, repeats=wait > 0)
        try:
            while not (self._closed or search.is_over()):
                search.listen()
        finally:
            search.stop()
        if self._closed:
            raise client_closed()
        return pb.FindReply(version=search.result(), tag=" ".join(sorted(search.seen)))

    def announce(
        self, record: pb.Record, holder: pb.Holder | None, patience: float | None
    ) -> pb.AnnounceReply:
        """Only this client's own holdings can conflict. Between clients, the newer record wins."""
        if holder is not None and holder.HasField("rank"):
            _refuse("world_size")
        for offer in list(self._offers.values()):
            held = offer.record
            if offer.admitting and held.name == record.name and held.stamp > record.stamp:
                same = held.content == record.content
                outcome = pb.AnnounceReply.ACCEPTED if same else pb.AnnounceReply.TAKEN
                return pb.AnnounceReply(outcome=outcome, record=held)
        reply = pb.AnnounceReply(outcome=pb.AnnounceReply.ACCEPTED, record=record)
        reply.record.stamp = record.stamp or time.time_ns()
        return reply

    def heartbeat(
        self, claims: Sequence[pb.Claim], load: float | None, followers: Sequence[pb.Follower] = ()
    ) -> pb.HeartbeatReply:
        return pb.HeartbeatReply(heartbeat_seconds=self._settings.lease / 4)

    def withdraw(self, claims: Sequence[pb.Claim], patience: float) -> None:
        """An offer that admits nobody is already left out of the answers."""

    def retire(self, model: str, version: str, patience: float) -> NoReturn:
        _refuse("retire")

    def next(
        self, model: str, after: str, after_stamp: int, wait: float, patience: float | None
    ) -> NoReturn:
        _refuse("wait")

    def list(self, model: str, patience: float | None) -> NoReturn:
        _refuse("versions")

    def tally(self, request: pb.TallyRequest, wait: float) -> NoReturn:
        _refuse("wait_for_readers")

    def close(self) -> None:
        self._closed = True


def _refuse(verb: str) -> NoReturn:
    raise InvalidInput(
        f"`{verb}` needs a coordinator, and this client has `peers` in its place: unset `peers` "
        "(WEIGHTWIRE_PEERS), and set `server`"
    )


def _is_refusal(error: LinkError) -> bool:
    return is_about_token(error) or isinstance(error, Distrusted)


class _Search:
    """A thread for each name and each address, so that one that stalls holds up no other."""

    def __init__(
        self,
        settings: Settings,
        tokens: Callable[[], Sequence[str]],
        name: pb.Name,
        seen: set[str],
        deadline: float,
        repeats: bool,
    ) -> None:
        self.seen = seen
        self._settings, self._deadline, self._repeats = settings, deadline, repeats
        self._tokens, self._errand = tokens, Open(inquiry=name)
        self._news: queue.SimpleQueue[tuple[str, Inventory | LinkError | None]]
        self._news = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._asked: set[str] = set()
        self._unresolved = set(settings.peers)
        self._busy = 0
        self._answered: set[str] = set()
        self._errors: dict[str, LinkError] = {}
        self._attempts: dict[str, int] = {}
        self._found: list[pb.Version] = []
        for peer in settings.peers:
            self._start(peer, resolved=False)

    def is_over(self) -> bool:
        errors = self._errors.values()
        with self._lock:
            all_failed = not self._unresolved and len(errors) >= len(self._asked)
            refused = all_failed and all(map(_is_refusal, errors))
            idle = not self._busy
        return time.monotonic() >= self._deadline or idle or (refused and not self._answered)

    def listen(self) -> None:
        try:
            address, news = self._news.get(timeout=_GRACE_SECONDS / 2)
        except queue.Empty:
            return
        if news is None:
            with self._lock:
                self._busy -= 1
        elif isinstance(news, LinkError):
            self._errors[address] = news
            self._attempts[address] = self._attempts.get(address, 0) + 1
        else:
            self._answered.add(address)
            self._found += news.versions
            if new := {h.id for version in news.versions for h in version.holders} - self.seen:
                self.seen |= new
                self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def stop(self) -> None:
        self._stopped.set()

    def result(self) -> pb.Version | None:
        if not self._answered:
            raise self._explain()
        if not self._found:
            return None
        record = max((version.record for version in self._found), key=lambda record: record.stamp)
        same = (version for version in self._found if version.record.content == record.content)
        holders = {holder.id: holder for version in same for holder in version.holders}
        return pb.Version(record=record, holders=holders.values(), variants=[record.name.variant])

    def _explain(self) -> Exception:
        with self._lock:
            asked = sorted({*self._asked, *self._errors, *map(str, self._unresolved)})
        stories = []
        for address in asked:
            count = self._attempts.get(address, 1)
            error = self._errors.get(address, "it gave no answer")
            stories.append(f"{address} ({count} attempt{'' if count == 1 else 's'}): {error}")
        why = f"0 of {len(stories)} peers answered: {first_few(stories, separator='; ')}"
        if self._errors and all(map(is_about_token, self._errors.values())):
            return Unauthorized(f"{why}: give every process the same WEIGHTWIRE_TOKEN")
        if self._errors and all(map(_is_refusal, self._errors.values())):
            return Unavailable(why)
        return Unavailable(f"{why}: check the `peers` setting, and the holders' `port`")

    def _start(self, address: Address, *, resolved: bool) -> None:
        with self._lock:
            if resolved:
                if str(address) in self._asked or len(self._asked) >= _MAX_ADDRESSES:
                    return
                self._asked.add(str(address))
            self._busy += 1
        threading.Thread(
            target=self._keep_trying, args=(address, resolved), name="weightwire-ask", daemon=True
        ).start()

    def _keep_trying(self, address: Address, resolved: bool) -> None:
        doublings = 0
        while True:
            try:
                if self._ask(str(address)) if resolved else self._resolve(address):
                    break
            except LinkError as error:
                self._news.put((str(address), error))
            pause = self._settings.dial_backoff * 2**doublings
            if not self._repeats or self._stopped.wait(pause):
                break
            doublings = min(doublings + 1, _MAX_DOUBLINGS)
        self._news.put((str(address), None))

    def _resolve(self, peer: Address) -> bool:
        """Says whether it is done. A name is not, for more holders may come to stand under it."""
        try:
            found = addresses.resolve(peer.host)
        except OSError as error:
            raise LinkError(f"it does not resolve: {error.strerror}") from None
        for ip in random.sample(found, len(found)):
            self._start(Address(ip, peer.port), resolved=True)
        with self._lock:
            self._unresolved.discard(peer)
        return found == [peer.host]

    def _ask(self, address: str) -> bool:
        """Says whether anybody there has the version."""
        seen: list[str] = []
        found, settings = False, self._settings
        while not self._stopped.is_set() and len(seen) < _MAX_REDIALS:
            seconds = min(settings.dial_timeout, max(self._deadline - time.monotonic(), 0.001))
            reply = run_errand(settings, address, self._tokens(), self._errand, seconds)
            self._news.put((address, reply.inventory))
            found = found or bool(reply.inventory.versions)
            seen.append(reply.inventory.address)
            if seen[-1] == address or set(seen[:-_REPEATS]) == set(seen):
                break
        return found
