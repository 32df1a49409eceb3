"""Leases: a stock peer's promise that its bytes stand still. Without digests it is the only one."""

import logging
import math
import threading
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Self

import grpc

from weightwire.errors import Conflict, NotFound, WeightwireError
from weightwire.modelexpress.protocol import p2p_pb2 as p2p
from weightwire.modelexpress.protocol import refit_pb2 as refit
from weightwire.modelexpress.protocol.peers import Declined, StockPeer
from weightwire.protocol.link import Link
from weightwire.settings import Settings
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

READ_LEASE_SECONDS = 270.0  # The least that a stock replica grants.


class Lease(ABC):
    """Renewed by a thread while it is entered. It counts from before each request was sent."""

    def __init__(self, seconds: float, pause: float, asked_at: float) -> None:
        self._seconds, self._pause, self._until = seconds, pause, asked_at + seconds
        self._lost = ""
        self._turn, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep, name="weightwire-lease", daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._ended.set()
        with self._turn:
            self._give_back()

    def vouch(self) -> None:
        if time.monotonic() >= self._until:
            self._try()
        if self._lost:
            raise LinkError(f"the lease was lost ({self._lost})", lasting=True)

    def confirm(self) -> None:
        self._try()
        self.vouch()

    @abstractmethod
    def _renew(self) -> bool:
        """Returns false if there was no answer. Raises `LinkError` if it is lost for good."""

    @abstractmethod
    def _give_back(self) -> None: ...

    def _keep(self) -> None:
        while not self._ended.wait(self._pause) and not self._lost:
            self._try()

    def _try(self) -> None:
        with self._turn:
            if self._lost or self._ended.is_set():
                return
            asked_at = time.monotonic()
            try:
                if self._renew():
                    self._until = asked_at + self._seconds
                elif time.monotonic() >= self._until:
                    self._lost = f"it could not be renewed for {self._seconds:g} s"
            except LinkError as error:
                self._lost = str(error)


class VersionLease(Lease):
    """A version never goes back to READY, so one renewal that succeeds covers any gap before it."""

    def __init__(
        self, link: Link, settings: Settings, version: refit.WeightVersion, patience: float
    ) -> None:
        seconds = math.ceil(settings.stale_after)
        super().__init__(seconds, min(seconds / 3, settings.lease / 4), time.monotonic())
        worker_id = f"{settings.name}-{uuid.uuid4().hex[:12]}"
        worker = refit.WorkerRegistration(
            worker_id=worker_id, role=refit.WORKER_ROLE_GENERATOR, model_name=version.model_name
        )
        self._link, self._version = link, version
        self._registration = refit.RegisterWorkerRequest(worker=worker, ttl_seconds=seconds)
        self._request = refit.RegisterVersionLeaseRequest(
            version_id=version.uid, worker_id=worker_id, ttl_seconds=seconds
        )
        self._ask(patience)

    def _ask(self, patience: float | None) -> None:
        self._link.call("RegisterWorker", self._registration, patience)
        self._lease = self._link.call("RegisterVersionLease", self._request, patience).lease

    def _renew(self) -> bool:
        try:
            self._ask(None)
            asking = refit.GetWeightVersionRequest(uid=self._version.uid)
            now = self._link.call("GetWeightVersion", asking, None).version
        except (NotFound, Conflict) as error:
            raise LinkError(str(error)) from None
        except WeightwireError as error:
            log.debug("Could not renew a lease: %s", error)
            return False
        if now.created_at_unix_ms != self._version.created_at_unix_ms:
            raise LinkError("its uid stands for another version now")
        return True

    def _give_back(self) -> None:
        lease = self._lease
        request = refit.DeleteVersionLeaseRequest(
            version_id=lease.version_id, lease_id=lease.lease_id, worker_id=lease.worker_id
        )
        try:
            self._link.call("DeleteVersionLease", request, None)
        except WeightwireError as error:
            log.debug("Could not end a lease: %s", error)  # It expires by itself.


class ReadLease(Lease):
    """From a replica. It cannot be extended, so a new one is taken before the last is released."""

    def __init__(self, peer: StockPeer, source_id: str, worker_id: str | None) -> None:
        super().__init__(READ_LEASE_SECONDS, READ_LEASE_SECONDS / 3, time.monotonic())
        self._peer = peer
        self._request = p2p.PrepareTensorReadRequest(mx_source_id=source_id, worker_id=worker_id)
        granted = peer.call("PrepareTensorRead", self._request)
        self.manifest: p2p.GetTensorManifestResponse = granted.manifest
        self._id = granted.lease_id
        if self.manifest.worker_id:
            self._request.worker_id = self.manifest.worker_id

    def confirm(self) -> None:
        """Only the replica knows whether it stopped waiting for us, and only a release asks it."""
        self.vouch()
        with self._turn:
            self._ended.set()
            try:
                self._release(self._id)
            except Declined as error:
                raise LinkError(f"the lease was lost ({error})") from None
            finally:
                self._id = ""

    def _renew(self) -> bool:
        try:
            granted = self._peer.call("PrepareTensorRead", self._request)
        except Declined as error:
            if error.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise
            return False  # It may be draining, and so waiting for the lease that we have.
        earlier, self._id = self._id, granted.lease_id
        self._release(earlier)
        return True

    def _give_back(self) -> None:
        with suppress(Declined):  # It expires by itself.
            if self._id:
                self._release(self._id)

    def _release(self, lease_id: str) -> None:
        request = p2p.ReleaseTensorReadRequest(
            mx_source_id=self._request.mx_source_id,
            worker_id=self._request.worker_id or None,
            lease_id=lease_id,
        )
        self._peer.call("ReleaseTensorRead", request)
