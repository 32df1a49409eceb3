"""The opt-ins for a fleet that still has ModelExpress workers: read from theirs, and serve to them.

Their ports check no token, and their bytes usually come with no digests.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Self

from weightwire.addresses import parse_address
from weightwire.aliases import peer_defaults
from weightwire.client import Client
from weightwire.errors import InvalidInput
from weightwire.layout.manifest import Manifest
from weightwire.modelexpress.offering import base
from weightwire.modelexpress.offering.base import Ports
from weightwire.modelexpress.offering.memory import device_id_of
from weightwire.modelexpress.offering.replica import ReplicaOffering
from weightwire.modelexpress.offering.trainer import TrainerOffering, slot_of
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.protocol.p2p_pb2 import SourceIdentity
from weightwire.modelexpress.reading.pulls import pull_replica, pull_version
from weightwire.modelexpress.reading.replica import MODEL_PREFIX
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.names import MAX_RANKS, check_count, check_text
from weightwire.settings import Settings
from weightwire.transfer.contents.given import require_torch
from weightwire.transfer.holding import Holding
from weightwire.transfer.results import operation
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.pull_job import Options

if TYPE_CHECKING:
    import torch

__all__ = ["Identity", "Offering", "offer", "pull", "tensors"]

_FRAMEWORKS = ("", "vllm", "sglang", "trt_llm")
_SERVICE_PORT = 6555


@dataclass(frozen=True)
class Identity:
    """What a replica is found by. Every field counts, and case does not."""

    model_name: str
    mx_version: str = ""
    backend_framework: str = ""
    tensor_parallel_size: int = 0
    pipeline_parallel_size: int = 0
    expert_parallel_size: int = 0
    dtype: str = ""
    quantization: str = ""
    revision: str = ""
    extra_parameters: Mapping[str, str] = field(default_factory=dict, hash=False)
    backend_framework_version: str = ""
    torch_version: str = ""
    cuda_version: str = ""
    triton_version: str = ""
    gpu_arch: str = ""
    compile_config_digest: str = ""

    def __post_init__(self) -> None:
        _message_of(self)

    @property
    def source_id(self) -> str:
        """As `weightwire status` shows it."""
        return source_id(_message_of(self))


class Offering:
    """Lasts until its own `release`, or its holding's. Dropping it does not release it."""

    def __init__(self, offering: base.Offering) -> None:
        self._offering = offering

    @property
    def worker_id(self) -> str:
        """As `weightwire status` shows it."""
        return self._offering.worker_id

    @property
    def address(self) -> str:
        """Where stock readers ask for its manifest. Empty with central metadata."""
        return self._offering.address

    def release(self, *, timeout: float | None = None) -> None:
        """Admit no new stock readers, and wait up to `timeout` for those under way."""
        self._offering.release(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def pull(
    client: Client,
    source: str | Identity,
    into: object = None,
    *,
    rank: int | None = None,
    service: str | None = None,
    cast: bool = False,
    staged: bool = False,
    serve: bool = True,
    timeout: float | None = None,
) -> Holding:
    """Fill `into` from a stock trainer's version, given its uid, or from a stock replica."""
    if not isinstance(client, Client):
        raise InvalidInput(f"Expected the Client that connect() gives, not {type(client).__name__}")
    _require_no_tls(client._node.settings)
    node, options = client._node, Options(cast, staged, serve, client._seconds(timeout))
    with operation("pull", "discovery", Name()) as clock:
        if not isinstance(source, Identity):
            _only_for("an Identity", rank=rank, service=service)
            return pull_version(node, _uid(source), into, options, clock)
        _only_for("a version's uid", cast=cast or None)
        if into is not None:
            require_torch()
        number = _rank(rank)
        service = _service_address(service or peer_defaults().service, number)
        return pull_replica(node, _message_of(source), number, service, into, options, clock)


def offer(
    holding: Holding,
    target: str | Identity,
    *,
    model: object = None,
    rank: int | None = None,
    central: bool | None = None,
    serverless: bool | None = None,
    slot: str | None = None,
    create: bool = False,
    digests: bool = False,
    port: int | None = None,
    metadata_port: int | None = None,
) -> Offering:
    """Serve a holding to stock readers too: in a slot of the version of this uid, or as a replica.

    It ends with the holding, whose release then waits for the stock readers that have a lease.
    """
    if not isinstance(holding, Holding):
        raise InvalidInput(
            f"Expected the Holding of a publish or a pull, not {type(holding).__name__}"
        )
    node, served = holding._serving()
    _require_no_tls(node.settings)
    defaults, device = peer_defaults(), device_id_of(served.memory)
    if not isinstance(target, Identity):
        _only_for("an Identity", model=model, rank=rank, central=central, serverless=serverless)
        number, size = (served.rank.number, served.rank.world_size) if served.rank else (0, 1)
        if create and slot is not None and size > 1:
            raise InvalidInput("`create=True` names every rank's slot: leave out `slot`")
        own = slot_of(number) if slot is None else check_text("slot", slot)
        slots = [own] if size == 1 else list(map(slot_of, range(size)))
        # Two versions are often offered at once, and only the gRPC port can serve both.
        ports = Ports(_port(port, defaults.port, device), _port(metadata_port, None, device))
        uid = _uid(target)
        filling = TrainerOffering(node, served, uid, own, slots if create else [], digests)
        return Offering(filling.start(ports))
    _only_for("a version's uid", slot=slot, create=create or None, digests=digests or None)
    serverless = defaults.service is not None if serverless is None else serverless
    central = defaults.central and not serverless if central is None else central
    if central and serverless:
        raise InvalidInput("Central metadata needs a server: leave out `central` or `serverless`")
    ports = Ports(
        _port(port, defaults.port or (_SERVICE_PORT if serverless else None), device),
        _port(metadata_port, defaults.metadata_port, device),
    )
    identity, expected = _message_of(target), _expected_of(served, model)
    replica = ReplicaOffering(
        node, served, identity, _rank(rank), expected, central=central, listed=not serverless
    )
    return Offering(replica.start(ports))


def tensors(model: object) -> "dict[str, torch.Tensor]":
    """A model under the names that stock replicas use, to publish and then offer."""
    require_torch()
    from weightwire.modelexpress.protocol.naming import stock_named

    return stock_named(model)


def _require_no_tls(settings: Settings) -> None:
    if settings.requires_tls:
        raise InvalidInput(
            "Stock ModelExpress peers move weights over NIXL, which is not encrypted, and TLS is "
            "required here: use a client with no `tls_*` setting for them"
        )


def _expected_of(served: Offer, model: object) -> Manifest:
    if model is not None:
        require_torch()
        from weightwire.modelexpress.protocol.naming import listed_by_replica

        return listed_by_replica(model)
    if served.catalog is None or not served.record.name.model.startswith(MODEL_PREFIX):
        raise InvalidInput(
            "Stock readers do not notice a tensor that they are not given: pass the `model` that "
            "they have, and publish `modelexpress.tensors(model)`"
        )
    return served.catalog


def _message_of(identity: Identity) -> SourceIdentity:
    values = {each.name: getattr(identity, each.name) for each in fields(identity)}
    check_text("model_name", identity.model_name)
    if (framework := str(identity.backend_framework or "").lower()) not in _FRAMEWORKS:
        raise InvalidInput(f"The backend_framework is one of {_FRAMEWORKS}, not {framework[:80]!r}")
    values["backend_framework"] = _FRAMEWORKS.index(framework)
    values["dtype"] = str(identity.dtype or "").removeprefix("torch.")
    message = SourceIdentity()
    for name, value in values.items():
        try:
            message.MergeFrom(SourceIdentity(**{name: value}))
        except (TypeError, ValueError, AttributeError):
            raise InvalidInput(
                f"An identity's {name} cannot be {repr(value)[:80]}: sizes are whole numbers from "
                "0, and all else is text"
            ) from None
    return message


def _only_for(kind: str, **arguments: object) -> None:
    if given := [f"`{name}`" for name, value in arguments.items() if value is not None]:
        raise InvalidInput(f"Only {kind} takes {' and '.join(given)}: leave that out")


def _uid(given: object) -> str:
    if not isinstance(given, str):
        raise InvalidInput(f"Expected an Identity or a version's uid, not {type(given).__name__}")
    return check_text("uid", given)


def _rank(rank: int | None) -> int:
    return 0 if rank is None else check_count("rank", rank, 0, MAX_RANKS - 1)


def _port(given: int | None, first: int | None, device: int) -> int:
    usual = first + device if first else 0
    return check_count("port", usual if given is None else given, 0, 65535)


def _service_address(pattern: str | None, rank: int) -> str:
    if pattern is None:
        return ""
    name = check_text("service", pattern).replace("{rank}", str(rank))
    try:
        has_port = re.search(r"(^[^:]*|\]):[0-9]+$", name)
        return str(parse_address(name if has_port else f"{name}:{_SERVICE_PORT + rank}"))
    except ValueError as error:
        raise InvalidInput(f"The service {pattern[:80]!r} is invalid: {error}") from None
