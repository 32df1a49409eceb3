"""Which caller is updating an engine. The steps of two would resume it under each other."""

import time

SILENCE_SECONDS = 10.0  # After which a caller counts as dead.


class Turn:
    def __init__(self) -> None:
        self.has_paused = False
        """Some caller has paused the engine for an update, so whoever finishes one resumes it."""
        self._caller: object = None
        self._heard = 0.0

    def take(self, caller: object) -> bool:
        if self._caller is None or time.monotonic() - self._heard > SILENCE_SECONDS:
            self._caller = caller
        return self.keep(caller)

    def keep(self, caller: object) -> bool:
        if is_theirs := caller == self._caller:
            self.renew()
        return is_theirs

    def renew(self) -> None:
        self._heard = time.monotonic()

    def leave(self, caller: object) -> None:
        if caller == self._caller:
            self._caller = None
