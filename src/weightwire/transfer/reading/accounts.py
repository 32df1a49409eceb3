"""What one pull received, alike for its report and for the metrics."""

from collections import Counter

from weightwire.telemetry import metrics


class Received(Counter[tuple[str, str, str]]):
    """Bytes by address, transport and name. The metric rises with it, piece by piece."""

    def __setitem__(self, source: tuple[str, str, str], nbytes: int) -> None:
        metrics.received_bytes.add(source[1], amount=nbytes - self[source])
        super().__setitem__(source, nbytes)

    @property
    def transports(self) -> set[str]:
        return {transport for _, transport, _ in self}
