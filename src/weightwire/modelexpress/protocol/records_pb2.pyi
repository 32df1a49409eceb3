from weightwire.modelexpress.protocol import p2p_pb2 as _p2p_pb2
from weightwire.modelexpress.protocol import refit_pb2 as _refit_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SurveyRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SurveyReply(_message.Message):
    __slots__ = ("sources", "versions")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[Listing]
    versions: _containers.RepeatedCompositeFieldContainer[VersionRecord]
    def __init__(self, sources: _Optional[_Iterable[_Union[Listing, _Mapping]]] = ..., versions: _Optional[_Iterable[_Union[VersionRecord, _Mapping]]] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("ref", "status", "heard_at", "body", "body_expires_at", "source_type", "endpoint", "identity")
    REF_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    HEARD_AT_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    BODY_EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ref: _p2p_pb2.SourceInstanceRef
    status: _p2p_pb2.SourceStatus
    heard_at: int
    body: str
    body_expires_at: int
    source_type: _p2p_pb2.MxSourceType
    endpoint: str
    identity: _p2p_pb2.SourceIdentity
    def __init__(self, ref: _Optional[_Union[_p2p_pb2.SourceInstanceRef, _Mapping]] = ..., status: _Optional[_Union[_p2p_pb2.SourceStatus, str]] = ..., heard_at: _Optional[int] = ..., body: _Optional[str] = ..., body_expires_at: _Optional[int] = ..., source_type: _Optional[_Union[_p2p_pb2.MxSourceType, str]] = ..., endpoint: _Optional[str] = ..., identity: _Optional[_Union[_p2p_pb2.SourceIdentity, _Mapping]] = ...) -> None: ...

class VersionRecord(_message.Message):
    __slots__ = ("version", "initial_state", "nonce", "shards", "leases")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INITIAL_STATE_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    version: _refit_pb2.WeightVersion
    initial_state: _refit_pb2.WeightVersionState
    nonce: str
    shards: _containers.RepeatedCompositeFieldContainer[_refit_pb2.WeightVersionShard]
    leases: _containers.RepeatedCompositeFieldContainer[_refit_pb2.VersionLease]
    def __init__(self, version: _Optional[_Union[_refit_pb2.WeightVersion, _Mapping]] = ..., initial_state: _Optional[_Union[_refit_pb2.WeightVersionState, str]] = ..., nonce: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[_refit_pb2.WeightVersionShard, _Mapping]]] = ..., leases: _Optional[_Iterable[_Union[_refit_pb2.VersionLease, _Mapping]]] = ...) -> None: ...

class Creation(_message.Message):
    __slots__ = ("record", "done")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    record: VersionRecord
    done: bool
    def __init__(self, record: _Optional[_Union[VersionRecord, _Mapping]] = ..., done: bool = ...) -> None: ...
