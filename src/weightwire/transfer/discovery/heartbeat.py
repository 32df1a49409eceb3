"""Keeps a client's offers listed: one heartbeat for all, with its load, and announcements again."""

import logging
import random
import threading
from collections.abc import Sequence
from contextlib import suppress

from weightwire.errors import Unauthorized, WeightwireError
from weightwire.fabric.load import LoadSampler
from weightwire.protocol.coordinator_pb2 import AnnounceReply
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.names import show
from weightwire.transfer.discovery.following import Following
from weightwire.transfer.discovery.peer_directory import PeerDirectory
from weightwire.transfer.serving.offer import Offer

log = logging.getLogger(__name__)

LISTED = (AnnounceReply.ACCEPTED, AnnounceReply.INCOMPLETE)

_RETRY_SECONDS = 1.0


class Heartbeat:
    def __init__(
        self, directory: DirectoryClient | PeerDirectory, sampler: LoadSampler, following: Following
    ) -> None:
        self.load: float | None = None
        self._directory, self._sampler, self._following = directory, sampler, following
        self._listed: set[Offer] = set()
        self._interval = _RETRY_SECONDS
        self._signer = directory.keyring.signer
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_beating, name="weightwire-heartbeat", daemon=True
        )
        self._thread.start()

    def announce(self, offer: Offer, patience: float | None) -> AnnounceReply:
        reply = self._directory.announce(offer.record, offer.listed_with(self.load), patience)
        self._interval = reply.heartbeat_seconds or _RETRY_SECONDS
        if offer.rank is not None:
            offer.rank.since = reply.since
        if reply.outcome == AnnounceReply.ACCEPTED:
            offer.record = reply.record
        if reply.outcome in LISTED:
            self.keep_listed(offer)
        return reply

    def announce_or_give_up(self, offer: Offer) -> None:
        """For an offer whose bytes are right whatever has become of its name since."""
        outcome = self.announce(offer, None).outcome
        if outcome not in LISTED:
            fate = "retired" if outcome == AnnounceReply.RETIRED else "published with other bytes"
            log.info("No longer serving %s, which was %s.", show(offer.record.name), fate)
            offer.admitting = False
            self._listed.discard(offer)
            offer.lost_name = True
            offer.withdraw_annexes()

    def keep_listed(self, offer: Offer) -> None:
        """Leave it to the heartbeats, which also announce an offer that never was."""
        self._listed.add(offer)
        if not offer.admitting:  # It was withdrawn while its announcement was on the way.
            self.withdraw([offer], _RETRY_SECONDS)

    def withdraw(self, offers: Sequence[Offer], patience: float) -> None:
        for offer in offers:
            offer.admitting = False
            self._listed.discard(offer)
        try:
            self._directory.withdraw([offer.claim for offer in offers], patience)
        except WeightwireError as error:
            # The listing expires by itself, and until then readers are refused when they dial.
            log.debug("Could not withdraw: %s", error)
        for offer in offers:
            offer.withdraw_annexes()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_beating(self) -> None:
        failing, self.load = False, self._sampler.sample()
        while True:
            pause = min(self._interval, _RETRY_SECONDS) if failing else self._interval
            if self._stopped.wait(random.uniform(0.8, 1) * pause):
                return
            self.load = self._sampler.sample()
            try:
                is_idle = not self._listed
                self._beat()
                failing = failing and is_idle  # With nothing to say, it has learnt nothing.
            except WeightwireError as error:
                if not failing and not self._stopped.is_set():
                    log.warning("%s. Still serving, and trying again.", error)
                failing = True

    def _beat(self) -> None:
        """A call of its own, so that no variable keeps released tensors alive between beats."""
        if listed := self._listed.copy():
            with self._following.carried() as followers:
                claims = [offer.claim for offer in listed]
                reply = self._directory.heartbeat(claims, self.load, followers)
            self._interval = reply.heartbeat_seconds or _RETRY_SECONDS
            forgotten, signer = set(reply.forgotten), self._directory.keyring.signer
            # A record that an old token sealed could not be brought back to a store that lost it.
            needs_seals = self._signer not in ("", signer)
            for offer in listed:
                if (needs_seals or offer.id in forgotten) and offer.admitting:
                    # Whoever may only read it is listed once another has published it.
                    with suppress(Unauthorized):
                        self.announce_or_give_up(offer)
            self._signer = signer
