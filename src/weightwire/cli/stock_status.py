"""The sources and versions of ModelExpress clients, as `status` shows them."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from google.protobuf.message import Message

from weightwire.coordinator.listings import show_place
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.p2p_pb2 import SourceIdentity
from weightwire.modelexpress.protocol.records_pb2 import (
    Listing,
    SurveyReply,
    SurveyRequest,
    VersionRecord,
)
from weightwire.protocol.link import Link, Unspoken
from weightwire.settings import Settings


def survey(settings: Settings, patience: float) -> SurveyReply:
    with closing(Link(settings, services.OVERVIEW)) as link:
        try:
            reply: SurveyReply = link.call("Survey", SurveyRequest(), patience)
        except Unspoken:  # An embedded coordinator has no such clients.
            return SurveyReply()
    return reply


def tables(stock: SurveyReply, levels: Sequence[str]) -> Iterator[list[list[str]]]:
    if stock.sources:
        head = ["MODELEXPRESS SOURCE", "ID", "KIND", "WORKER", "RANK", "STATUS", "LOAD", "PLACE"]
        yield [head, *(_source_row(listing, levels) for listing in stock.sources)]
    if stock.versions:
        head = ["MODELEXPRESS VERSION", "MODEL", "FORMAT", "STATE", "FROM", "LEASES"]
        yield [head, *map(_version_row, stock.versions)]


def as_json(stock: SurveyReply) -> dict[str, object]:
    sources = [
        {
            "model": each.ref.model_name,
            "source_id": each.ref.mx_source_id,
            "identity": _arguments(each.identity) if each.HasField("identity") else None,
            "kind": _word(each, "source_type"),
            "worker_id": each.ref.worker_id,
            "rank": each.ref.worker_rank,
            "status": _word(each, "status"),
            "address": each.endpoint or None,
            "accelerator": each.ref.accelerator,
            "load": each.ref.source_load if each.ref.HasField("source_load") else None,
            "place": dict(each.ref.topology),
        }
        for each in stock.sources
    ]
    versions = [
        {
            "model": each.version.model_name,
            "uid": each.version.uid,
            "format": _word(each.version, "payload_format"),
            "state": _word(each.version, "state"),
            "base": each.version.base_version_id or None,
            "uri": each.version.object_storage.uri or None,
            "slots": _fillers(each),
            "leases": sorted(lease.worker_id for lease in each.leases),
        }
        for each in stock.versions
    ]
    return {"sources": sources, "versions": versions}


def _source_row(listing: Listing, levels: Sequence[str]) -> list[str]:
    ref = listing.ref
    what = [ref.model_name, ref.mx_source_id, _word(listing, "source_type")]
    who = [ref.worker_id, str(ref.worker_rank), _word(listing, "status")]
    load = f"{ref.source_load:.0%}" if ref.HasField("source_load") else "unknown"
    return [*what, *who, load, show_place(ref.topology, levels)]


def _version_row(record: VersionRecord) -> list[str]:
    version, slots = record.version, _fillers(record)
    where = version.object_storage.uri or f"{sum(map(bool, slots.values()))} of {len(slots)} slots"
    how = [_word(version, "payload_format"), _word(version, "state"), where]
    return [version.uid, version.model_name, *how, str(len(record.leases))]


def _arguments(identity: SourceIdentity) -> dict[str, object]:
    """As `modelexpress.Identity` takes them."""
    given = {field.name: value for field, value in identity.ListFields()}
    given.pop("mx_source_type", None)
    if identity.backend_framework:
        given["backend_framework"] = _word(identity, "backend_framework")
    return given | {"extra_parameters": dict(identity.extra_parameters)}


def _fillers(record: VersionRecord) -> dict[str, list[str]]:
    slots: dict[str, list[str]] = {slot: [] for slot in record.version.expected_source_slots}
    for shard in record.shards:
        slots[shard.source_slot_id].append(shard.worker_id)
    return slots


def _word(message: Message, field: str) -> str:
    """An enum's value without its type's prefix, or the number that a later client may send."""
    kinds, number = message.DESCRIPTOR.fields_by_name[field].enum_type, getattr(message, field)
    if kinds is None or number not in kinds.values_by_number:
        return str(number)
    words_in_type = sum(map(str.isupper, kinds.name))
    return str(kinds.values_by_number[number].name.split("_", words_in_type)[-1].lower())
