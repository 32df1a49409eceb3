from weightwire.protocol import coordinator_pb2 as _coordinator_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("open", "manifest", "read", "digest", "verify", "done", "expect", "vouch", "leave", "patch", "digest_kind", "wanted_by_others", "on_gpu", "reader", "densest")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    EXPECT_FIELD_NUMBER: _ClassVar[int]
    VOUCH_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    PATCH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_KIND_FIELD_NUMBER: _ClassVar[int]
    WANTED_BY_OTHERS_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    DENSEST_FIELD_NUMBER: _ClassVar[int]
    open: Open
    manifest: bytes
    read: Selection
    digest: Selection
    verify: Selection
    done: bool
    expect: Selection
    vouch: bool
    leave: bool
    patch: Selection
    digest_kind: str
    wanted_by_others: bool
    on_gpu: bool
    reader: str
    densest: float
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., manifest: _Optional[bytes] = ..., read: _Optional[_Union[Selection, _Mapping]] = ..., digest: _Optional[_Union[Selection, _Mapping]] = ..., verify: _Optional[_Union[Selection, _Mapping]] = ..., done: bool = ..., expect: _Optional[_Union[Selection, _Mapping]] = ..., vouch: bool = ..., leave: bool = ..., patch: _Optional[_Union[Selection, _Mapping]] = ..., digest_kind: _Optional[str] = ..., wanted_by_others: bool = ..., on_gpu: bool = ..., reader: _Optional[str] = ..., densest: _Optional[float] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("nonce", "proofs", "holder_id", "content", "transport", "pull_id", "inquiry", "drain", "model", "key")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOFS_FIELD_NUMBER: _ClassVar[int]
    HOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PULL_ID_FIELD_NUMBER: _ClassVar[int]
    INQUIRY_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    proofs: _containers.RepeatedScalarFieldContainer[bytes]
    holder_id: str
    content: str
    transport: str
    pull_id: bytes
    inquiry: _coordinator_pb2.Name
    drain: bool
    model: str
    key: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, nonce: _Optional[bytes] = ..., proofs: _Optional[_Iterable[bytes]] = ..., holder_id: _Optional[str] = ..., content: _Optional[str] = ..., transport: _Optional[str] = ..., pull_id: _Optional[bytes] = ..., inquiry: _Optional[_Union[_coordinator_pb2.Name, _Mapping]] = ..., drain: bool = ..., model: _Optional[str] = ..., key: _Optional[_Iterable[int]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("block_ranges", "slices", "slice_word")
    BLOCK_RANGES_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    SLICE_WORD_FIELD_NUMBER: _ClassVar[int]
    block_ranges: bytes
    slices: bytes
    slice_word: int
    def __init__(self, block_ranges: _Optional[bytes] = ..., slices: _Optional[bytes] = ..., slice_word: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("refusal", "opened", "manifest", "data", "not_yet", "intact", "inventory", "draining", "ready", "patches")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    NOT_YET_FIELD_NUMBER: _ClassVar[int]
    INTACT_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    refusal: Refusal
    opened: Opened
    manifest: bytes
    data: Data
    not_yet: Progress
    intact: bool
    inventory: Inventory
    draining: Draining
    ready: bool
    patches: Patches
    def __init__(self, refusal: _Optional[_Union[Refusal, _Mapping]] = ..., opened: _Optional[_Union[Opened, _Mapping]] = ..., manifest: _Optional[bytes] = ..., data: _Optional[_Union[Data, _Mapping]] = ..., not_yet: _Optional[_Union[Progress, _Mapping]] = ..., intact: bool = ..., inventory: _Optional[_Union[Inventory, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ..., ready: bool = ..., patches: _Optional[_Union[Patches, _Mapping]] = ...) -> None: ...

class Patches(_message.Message):
    __slots__ = ("lengths", "digests", "progress")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    lengths: bytes
    digests: bytes
    progress: Progress
    def __init__(self, lengths: _Optional[bytes] = ..., digests: _Optional[bytes] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("line", "receiving")
    LINE_FIELD_NUMBER: _ClassVar[int]
    RECEIVING_FIELD_NUMBER: _ClassVar[int]
    line: _containers.RepeatedCompositeFieldContainer[Mark]
    receiving: bool
    def __init__(self, line: _Optional[_Iterable[_Union[Mark, _Mapping]]] = ..., receiving: bool = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("holder_id", "front_bytes", "just_tried")
    HOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    FRONT_BYTES_FIELD_NUMBER: _ClassVar[int]
    JUST_TRIED_FIELD_NUMBER: _ClassVar[int]
    holder_id: str
    front_bytes: int
    just_tried: bool
    def __init__(self, holder_id: _Optional[str] = ..., front_bytes: _Optional[int] = ..., just_tried: bool = ...) -> None: ...

class Inventory(_message.Message):
    __slots__ = ("proof", "versions", "address")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    versions: _containers.RepeatedCompositeFieldContainer[_coordinator_pb2.Version]
    address: str
    def __init__(self, proof: _Optional[bytes] = ..., versions: _Optional[_Iterable[_Union[_coordinator_pb2.Version, _Mapping]]] = ..., address: _Optional[str] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ("proof", "readers")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    readers: int
    def __init__(self, proof: _Optional[bytes] = ..., readers: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "detail", "owner")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Refusal.Reason]
        UNAUTHORIZED: _ClassVar[Refusal.Reason]
        NOT_HELD: _ClassVar[Refusal.Reason]
        CHANGED: _ClassVar[Refusal.Reason]
        UNSUPPORTED: _ClassVar[Refusal.Reason]
    REASON_UNSPECIFIED: Refusal.Reason
    UNAUTHORIZED: Refusal.Reason
    NOT_HELD: Refusal.Reason
    CHANGED: Refusal.Reason
    UNSUPPORTED: Refusal.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    reason: Refusal.Reason
    detail: str
    owner: str
    def __init__(self, reason: _Optional[_Union[Refusal.Reason, str]] = ..., detail: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("proof", "manifest_digest", "catalog_digest", "digest_kind", "max_piece_bytes", "accepted", "progress", "takes_long_pieces", "has_patches", "upload_rate", "max_gpu_piece_bytes")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CATALOG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    DIGEST_KIND_FIELD_NUMBER: _ClassVar[int]
    MAX_PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TAKES_LONG_PIECES_FIELD_NUMBER: _ClassVar[int]
    HAS_PATCHES_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_RATE_FIELD_NUMBER: _ClassVar[int]
    MAX_GPU_PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    manifest_digest: bytes
    catalog_digest: bytes
    digest_kind: str
    max_piece_bytes: int
    accepted: bool
    progress: Progress
    takes_long_pieces: bool
    has_patches: bool
    upload_rate: int
    max_gpu_piece_bytes: int
    def __init__(self, proof: _Optional[bytes] = ..., manifest_digest: _Optional[bytes] = ..., catalog_digest: _Optional[bytes] = ..., digest_kind: _Optional[str] = ..., max_piece_bytes: _Optional[int] = ..., accepted: bool = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., takes_long_pieces: bool = ..., has_patches: bool = ..., upload_rate: _Optional[int] = ..., max_gpu_piece_bytes: _Optional[int] = ...) -> None: ...

class Data(_message.Message):
    __slots__ = ("digests", "runs", "devices", "nixl_agent", "lent", "progress", "waited_seconds", "gpu_buffer", "why_not_on_gpu")
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    NIXL_AGENT_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GPU_BUFFER_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_ON_GPU_FIELD_NUMBER: _ClassVar[int]
    digests: bytes
    runs: bytes
    devices: bytes
    nixl_agent: NixlAgent
    lent: bool
    progress: Progress
    waited_seconds: float
    gpu_buffer: GpuBuffer
    why_not_on_gpu: str
    def __init__(self, digests: _Optional[bytes] = ..., runs: _Optional[bytes] = ..., devices: _Optional[bytes] = ..., nixl_agent: _Optional[_Union[NixlAgent, _Mapping]] = ..., lent: bool = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., waited_seconds: _Optional[float] = ..., gpu_buffer: _Optional[_Union[GpuBuffer, _Mapping]] = ..., why_not_on_gpu: _Optional[str] = ...) -> None: ...

class GpuBuffer(_message.Message):
    __slots__ = ("handle", "address", "nbytes")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    address: int
    nbytes: int
    def __init__(self, handle: _Optional[bytes] = ..., address: _Optional[int] = ..., nbytes: _Optional[int] = ...) -> None: ...

class NixlAgent(_message.Message):
    __slots__ = ("name", "generation", "metadata", "epoch", "edges", "backend", "tcp_ports")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    TCP_PORTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    generation: int
    metadata: bytes
    epoch: int
    edges: bytes
    backend: str
    tcp_ports: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., generation: _Optional[int] = ..., metadata: _Optional[bytes] = ..., epoch: _Optional[int] = ..., edges: _Optional[bytes] = ..., backend: _Optional[str] = ..., tcp_ports: _Optional[_Iterable[int]] = ...) -> None: ...
