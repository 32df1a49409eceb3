"""What makes a request to `RefitService` malformed, whatever the store holds."""

import re

from google.protobuf.message import Message

from weightwire.errors import InvalidInput
from weightwire.modelexpress.protocol import refit_pb2 as pb
from weightwire.protocol.names import check_text


def require(message: Message, *names: str) -> None:
    """Each of these fields is a text that is not blank, a known enum value, or else not 0."""
    for name in names:
        value, kinds = getattr(message, name), message.DESCRIPTOR.fields_by_name[name].enum_type
        if not (value.strip() if isinstance(value, str) else value):
            raise InvalidInput(f"The request needs a `{name}`")
        if isinstance(value, str):
            check_text(name, value)
        elif kinds is not None and value not in kinds.values_by_number:
            raise InvalidInput(f"There is no `{name}` {value}")


def check_creation(request: pb.CreateWeightVersionRequest) -> None:
    given = [name for name in ("uid", "base_version_id") if request.HasField(name)]
    require(request, "model_name", "idempotency_key", "payload_format", "state", *given)
    form, slots = request.payload_format, request.expected_source_slots
    if ("base_version_id" in given) != (form == pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA):
        raise InvalidInput("An XOR_DELTA needs a `base_version_id`, and no other format takes one")
    if request.HasField("object_storage"):
        stored = request.object_storage
        if stored.storage_type != pb.OBJECT_STORAGE_TYPE_S3:
            raise InvalidInput("The `storage_type` must be S3")
        if not re.fullmatch(r"s3://[^/?#]+/[^/?#][^?#]*", check_text("uri", stored.uri)):
            raise InvalidInput("The `uri` must be s3://BUCKET/KEY, with no ? or #")
        if slots or request.state == pb.WEIGHT_VERSION_STATE_RELEASING:
            raise InvalidInput("A stored version has no slots, and starts as STAGING or READY")
    elif form == pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT:
        raise InvalidInput("A FULL_HF_CHECKPOINT needs `object_storage`")
    elif request.state != pb.WEIGHT_VERSION_STATE_STAGING:
        raise InvalidInput("A version that workers serve starts as STAGING")
    elif not slots or len(set(slots)) < len(slots) or not all(map(str.strip, slots)):
        raise InvalidInput("`expected_source_slots` needs one or more names, all different")
    for slot in slots:
        check_text("slot", slot)
