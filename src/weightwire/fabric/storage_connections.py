"""How many connections a head and its helpers open to their origin. Pure: no clock.

Where a service limits each connection, more are faster. Where one link is the limit, more only
starve some of them for seconds, and every relay waits for those pieces. From outside the two look
alike, so it tries: it doubles them, and keeps that only if the rate grows.
"""

_WORTH_IT = 1.3
_MEASURE_SECONDS = 0.5
_FIRST_REST_SECONDS = 10.0


class ConnectionTuner:
    def __init__(self) -> None:
        self.scale = 1
        self._lanes, self._may_grow = 1, False
        self._rest, self._rests_until = _FIRST_REST_SECONDS, 0.0
        self._rate_before: float | None = None  # During a trial.
        self._start_again()

    def runs(self, lanes: int, may_grow: bool) -> None:
        """Tell it what the present `scale` comes to, whenever that may have changed."""
        if lanes != self._lanes:
            self._start_again()
        self._lanes, self._may_grow = lanes, may_grow

    def heard(self, nbytes: int, now: float) -> None:
        """A piece arrived. The first round after a change began before it, and does not count."""
        self._pieces += 1
        if self._pieces <= self._lanes:
            self._since = now
            return
        self._nbytes += nbytes
        if self._pieces >= 3 * self._lanes and now - self._since >= _MEASURE_SECONDS:
            self._judge(self._nbytes / (now - self._since), now)
            self._start_again()

    def _judge(self, rate: float, now: float) -> None:
        before, self._rate_before = self._rate_before, None
        if before is not None and rate < _WORTH_IT * before:
            self.scale //= 2
            self._rest, self._rests_until = 2 * self._rest, now + self._rest
        elif self._may_grow and now >= self._rests_until:
            self.scale, self._rate_before = 2 * self.scale, rate

    def _start_again(self) -> None:
        self._pieces = self._nbytes = 0
        self._since = 0.0
