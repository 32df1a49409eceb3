"""Two child processes, neither the other's parent, as a holder and its reader would be."""

import os
import re
import select
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from weightwire.aliases import PREFIXES
from weightwire.cli.doctor.end import FOLDER_VARIABLE, LOG_VARIABLE, End
from weightwire.cli.worker import Worker
from weightwire.errors import Unavailable, WeightwireError
from weightwire.settings import Settings

Role = Literal["holder", "reader"]

_ROLES: tuple[Role, ...] = ("holder", "reader")
_PATIENCE_SECONDS = 60.0  # Importing torch from a network disk can take most of this.
_COMPLAINT = re.compile(r"^E\d{4} |\b(ERROR|FATAL|Fatal|Caught signal)\b|^\w*Error: ")
# Every other setting could point the children at the user's own fleet, store or ports.
_PASSED_ON = (
    *("WEIGHTWIRE_TOKEN", "WEIGHTWIRE_TOKEN_FILE", "MX_AUTH_TOKEN_PATH"),
    *("WEIGHTWIRE_NIXL_BACKEND", "MX_NIXL_BACKEND", "MX_RDMA_NIC_PIN", "WEIGHTWIRE_BUFFER_BYTES"),
)


class Crashed(Unavailable):
    """A child died or hung. The next call gets a new one."""


class Siblings:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._log = folder / "log"
        self._env = {
            name: ""
            for name in os.environ
            if name.startswith(("WEIGHTWIRE_", *PREFIXES))
            if name not in _PASSED_ON
        } | {"WEIGHTWIRE_INSECURE": str(settings.insecure)}
        self._workers: dict[Role, Worker] = {}
        self._log.touch()

    def call(self, role: Role, method: str, *arguments: object) -> Any:
        """Raises `Crashed`, or the `WeightwireError` that the method did."""
        self._begin(role, method, *arguments)
        return self._result(role)

    def call_both(self, method: str, *arguments: object) -> None:
        """Side by side."""
        try:
            for role in _ROLES:
                self._begin(role, method, *arguments)
            for role in _ROLES:
                self._result(role)
        except WeightwireError:
            self.close()  # Or the other's answer would be taken for that of the next call.
            raise

    def take_complaint(self) -> str:
        """The first error that a child has printed since the last call, or nothing."""
        lines = self._log.read_text(errors="replace").splitlines()
        self._log.write_bytes(b"")
        return next((" ".join(line.split())[:400] for line in lines if _COMPLAINT.search(line)), "")

    def close(self) -> None:
        for role in list(self._workers):
            self._end(role)

    def _begin(self, role: Role, method: str, *arguments: object) -> None:
        if role not in self._workers:
            folder = tempfile.mkdtemp(dir=self._folder)
            env = self._env | {FOLDER_VARIABLE: folder, LOG_VARIABLE: str(self._log)}
            self._workers[role] = Worker(f"{End.__module__}:{End.__name__}", env=env)
        self._workers[role].begin(method, *arguments)

    def _result(self, role: Role) -> Any:
        worker = self._workers[role]
        if not select.select([worker], [], [], _PATIENCE_SECONDS)[0]:
            self._end(role)
            raise Crashed(f"The {role} hung for {_PATIENCE_SECONDS:g} s")
        try:
            return worker.result()
        except Unavailable:
            if (status := worker.process.poll()) is None:
                raise
        self._end(role)
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise Crashed(f"The {role} died ({how})")

    def _end(self, role: Role) -> None:
        worker = self._workers.pop(role)
        worker.process.kill()
        worker.close()


@contextmanager
def two_siblings(settings: Settings) -> Iterator[Siblings]:
    with tempfile.TemporaryDirectory(prefix="weightwire-doctor-") as folder:
        siblings = Siblings(Path(folder), settings)
        try:
            yield siblings
        finally:
            siblings.close()
