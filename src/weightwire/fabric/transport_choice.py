"""Which transports to try for a holder, and in what order."""

from weightwire.protocol.coordinator_pb2 import Holder


def rank_transports(setting: str, *, same_machine: bool, rdma: bool, on_device: bool) -> list[str]:
    """The transports that could serve this pair, best first.

    Without RDMA, UCX may have a thread of the holder carry out each read. That is slow, and it
    aborts a holder that is capturing a CUDA graph, so `auto` leaves NIXL out. On one machine,
    `local` goes from GPU to GPU without a NIC, but not from one pod to another.
    """
    if setting != "auto":
        return [setting]
    if same_machine:
        return ["local", "nixl", "tcp"] if on_device and rdma else ["local", "tcp"]
    return ["nixl", "tcp"] if rdma else ["tcp"]


def why_unreachable(holder: Holder, transport: str, network: str) -> str | None:
    """What its listing already says against dialling a holder in this way."""
    if transport not in holder.transports:
        return f"it offers only {', '.join(holder.transports)}"
    if transport == "local":
        return None if holder.network == network else "it is on another host or network namespace"
    if not holder.address:
        return (
            "it has no address, or listens only on its own host's loopback: give it one that this "
            "host can reach, with its `host` setting (WEIGHTWIRE_HOST)"
        )
    return None
