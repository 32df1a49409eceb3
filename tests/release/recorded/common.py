"""What all recordings share: their folder, their inputs, and 0.1.0's view of a message."""

import hmac
import io
import json
import struct
from functools import cache, partial
from pathlib import Path

import torch
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from weightwire.protocol import coordinator_pb2, peer_pb2

FOLDER = Path(__file__).parents[1] / "0.1.0"
TOKEN = "the recording's token"
MODEL = "org/Policy"
GREETING = struct.Struct("<4sI16s")


def step(number):
    """From arithmetic alone, so that they never change."""
    numbers = torch.arange(24 * 20).view(24, 20)
    up = (numbers * 37).to(torch.int16)
    up[::11, ::7] += 300 * number
    scale = (numbers[:2] * 1_000_003).to(torch.int32).view(torch.float32)
    return {"layers.0.up": up.view(torch.bfloat16), "layers.0.échelle": scale}


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def as_text(value):
    return json.dumps(value, indent=1) + "\n"


def proof(role, *nonces):
    return hmac.digest(TOKEN.encode(), b"weightwire " + role + b"".join(nonces), "sha256")


def framed(body):
    return struct.pack("<I", len(body)) + body


def frames_in(data):
    return iter(partial(next_frame, io.BytesIO(data)), None)


def next_frame(stream):
    """`None` at the end."""
    return stream.read(struct.unpack("<I", head)[0]) if len(head := stream.read(4)) == 4 else None


def record_schemas(path):
    files = (module.DESCRIPTOR.serialized_pb for module in (coordinator_pb2, peer_pb2))
    parsed = map(descriptor_pb2.FileDescriptorProto.FromString, files)
    path.write_bytes(descriptor_pb2.FileDescriptorSet(file=parsed).SerializeToString())


@cache
def schemas():
    pool, saved = descriptor_pool.DescriptorPool(), (FOLDER / "schemas.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(saved).file:
        pool.Add(file)
    return pool


def released(name):
    """The message's class as 0.1.0 has it, which passes over the fields that came later."""
    return message_factory.GetMessageClass(schemas().FindMessageTypeByName(f"weightwire.v1.{name}"))


def fields_of(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def blurred(value, *, any_value=(), optional=()):
    """Without what differs from run to run. Keys in `any_value` must still be there."""
    if isinstance(value, list):
        return [blurred(item, any_value=any_value, optional=optional) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "*" if key in any_value else blurred(item, any_value=any_value, optional=optional)
        for key, item in value.items()
        if key not in optional
    }


def without_additions(today, recorded):
    """Today's JSON, less the keys that the recording does not have."""
    if isinstance(today, dict) and isinstance(recorded, dict):
        return {k: without_additions(v, recorded[k]) for k, v in today.items() if k in recorded}
    if isinstance(today, list) and isinstance(recorded, list) and len(today) == len(recorded):
        return list(map(without_additions, today, recorded))
    return today
