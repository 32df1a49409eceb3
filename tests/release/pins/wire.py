"""The numbers and names that travel between processes, or are stored."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from weightwire.cli.bench.pull_cases import SENDER
from weightwire.cli.bench.sync.steps import TRAINER
from weightwire.cli.doctor.crossing import _CROSSER
from weightwire.cli.pair import meeting
from weightwire.layout.dtypes import DTYPES
from weightwire.modelexpress.protocol import services
from weightwire.protocol import peer_pb2
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.routes import Service

_SERVICES = [SERVICE, *(each for each in vars(services).values() if isinstance(each, Service))]


def protobuf():
    facts = {}
    for file in dict.fromkeys([peer_pb2.DESCRIPTOR, *(each.calls.file for each in _SERVICES)]):
        parsed = FileDescriptorProto.FromString(file.serialized_pb)
        facts |= _of_scope(parsed.package, parsed.message_type, parsed.enum_type)
    for service in _SERVICES:
        for call in service.calls.methods:
            reply = "stream " * call.server_streaming + call.output_type.name
            facts[f"/{service.path}/{call.name}"] = f"{call.input_type.name} -> {reply}"
    return facts


def dtypes():
    return {each.name: f"code {code}, {each.itemsize} bytes" for code, each in enumerate(DTYPES)}


def paired_roles():
    """One host may ask these of the other, so a new version of the link is new names here."""
    calls = ((role.name, call) for role in (SENDER, TRAINER, _CROSSER) for call in role.calls)
    return {f"link {meeting.VERSION}: {role}({call})": "" for role, call in calls}


def _of_scope(scope, messages, enums):
    facts = {f"{scope}.{e.name}.{v.name}": str(v.number) for e in enums for v in e.value}
    for message in messages:
        path = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name.rpartition(".")[2] or FieldDescriptorProto.Type.Name(field.type)
            fact = f"{field.number} {'repeated ' * (field.label == field.LABEL_REPEATED)}{kind}"
            if field.HasField("oneof_index"):
                fact += f" in {message.oneof_decl[field.oneof_index].name}"
            facts[f"{path}.{field.name}"] = fact
        facts |= _of_scope(path, message.nested_type, message.enum_type)
    return facts
