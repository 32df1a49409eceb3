from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Name(_message.Message):
    __slots__ = ("model", "version", "variant")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    variant: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., variant: _Optional[str] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("name", "content", "stamp", "nbytes", "metadata_json", "run", "shares", "unchecked", "base", "seal")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    name: Name
    content: str
    stamp: int
    nbytes: int
    metadata_json: str
    run: str
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    unchecked: bool
    base: str
    seal: bytes
    def __init__(self, name: _Optional[_Union[Name, _Mapping]] = ..., content: _Optional[str] = ..., stamp: _Optional[int] = ..., nbytes: _Optional[int] = ..., metadata_json: _Optional[str] = ..., run: _Optional[str] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., unchecked: bool = ..., base: _Optional[str] = ..., seal: _Optional[bytes] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("manifest", "content")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    manifest: bytes
    content: str
    def __init__(self, manifest: _Optional[bytes] = ..., content: _Optional[str] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("number", "world_size", "run", "content", "catalog", "since")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    number: int
    world_size: int
    run: str
    content: str
    catalog: bytes
    since: int
    def __init__(self, number: _Optional[int] = ..., world_size: _Optional[int] = ..., run: _Optional[str] = ..., content: _Optional[str] = ..., catalog: _Optional[bytes] = ..., since: _Optional[int] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("id", "name", "address", "machine", "network", "local_socket", "transports", "nbytes", "stamp", "place", "load", "manifest", "whole", "reading", "rank", "has_delta")
    class PlaceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HAS_DELTA_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    address: str
    machine: str
    network: str
    local_socket: str
    transports: _containers.RepeatedScalarFieldContainer[str]
    nbytes: int
    stamp: int
    place: _containers.ScalarMap[str, str]
    load: float
    manifest: bytes
    whole: bool
    reading: Reading
    rank: Rank
    has_delta: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., address: _Optional[str] = ..., machine: _Optional[str] = ..., network: _Optional[str] = ..., local_socket: _Optional[str] = ..., transports: _Optional[_Iterable[str]] = ..., nbytes: _Optional[int] = ..., stamp: _Optional[int] = ..., place: _Optional[_Mapping[str, str]] = ..., load: _Optional[float] = ..., manifest: _Optional[bytes] = ..., whole: bool = ..., reading: _Optional[_Union[Reading, _Mapping]] = ..., rank: _Optional[_Union[Rank, _Mapping]] = ..., has_delta: bool = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("content", "key", "sources", "revision", "avoided", "verified_bytes", "selector", "levels", "reads_for_others")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    AVOIDED_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    READS_FOR_OTHERS_FIELD_NUMBER: _ClassVar[int]
    content: str
    key: _containers.RepeatedScalarFieldContainer[int]
    sources: _containers.ScalarMap[str, int]
    revision: int
    avoided: _containers.RepeatedScalarFieldContainer[str]
    verified_bytes: int
    selector: str
    levels: _containers.RepeatedScalarFieldContainer[str]
    reads_for_others: bool
    def __init__(self, content: _Optional[str] = ..., key: _Optional[_Iterable[int]] = ..., sources: _Optional[_Mapping[str, int]] = ..., revision: _Optional[int] = ..., avoided: _Optional[_Iterable[str]] = ..., verified_bytes: _Optional[int] = ..., selector: _Optional[str] = ..., levels: _Optional[_Iterable[str]] = ..., reads_for_others: bool = ...) -> None: ...

class AnnounceRequest(_message.Message):
    __slots__ = ("record", "holder")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    record: Record
    holder: Holder
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., holder: _Optional[_Union[Holder, _Mapping]] = ...) -> None: ...

class AnnounceReply(_message.Message):
    __slots__ = ("outcome", "record", "heartbeat_seconds", "since", "grants")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OUTCOME_UNSPECIFIED: _ClassVar[AnnounceReply.Outcome]
        ACCEPTED: _ClassVar[AnnounceReply.Outcome]
        TAKEN: _ClassVar[AnnounceReply.Outcome]
        RETIRED: _ClassVar[AnnounceReply.Outcome]
        INCOMPLETE: _ClassVar[AnnounceReply.Outcome]
        RIVALLED: _ClassVar[AnnounceReply.Outcome]
    OUTCOME_UNSPECIFIED: AnnounceReply.Outcome
    ACCEPTED: AnnounceReply.Outcome
    TAKEN: AnnounceReply.Outcome
    RETIRED: AnnounceReply.Outcome
    INCOMPLETE: AnnounceReply.Outcome
    RIVALLED: AnnounceReply.Outcome
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    outcome: AnnounceReply.Outcome
    record: Record
    heartbeat_seconds: float
    since: int
    grants: Grants
    def __init__(self, outcome: _Optional[_Union[AnnounceReply.Outcome, str]] = ..., record: _Optional[_Union[Record, _Mapping]] = ..., heartbeat_seconds: _Optional[float] = ..., since: _Optional[int] = ..., grants: _Optional[_Union[Grants, _Mapping]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("name", "holder_id", "stamp", "rank")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    name: Name
    holder_id: str
    stamp: int
    rank: Rank
    def __init__(self, name: _Optional[_Union[Name, _Mapping]] = ..., holder_id: _Optional[str] = ..., stamp: _Optional[int] = ..., rank: _Optional[_Union[Rank, _Mapping]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("claims", "load", "followers")
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    load: float
    followers: _containers.RepeatedCompositeFieldContainer[Follower]
    def __init__(self, claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., load: _Optional[float] = ..., followers: _Optional[_Iterable[_Union[Follower, _Mapping]]] = ...) -> None: ...

class HeartbeatReply(_message.Message):
    __slots__ = ("forgotten", "heartbeat_seconds", "grants")
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    forgotten: _containers.RepeatedScalarFieldContainer[str]
    heartbeat_seconds: float
    grants: Grants
    def __init__(self, forgotten: _Optional[_Iterable[str]] = ..., heartbeat_seconds: _Optional[float] = ..., grants: _Optional[_Union[Grants, _Mapping]] = ...) -> None: ...

class WithdrawRequest(_message.Message):
    __slots__ = ("claims",)
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    def __init__(self, claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ...) -> None: ...

class RetireRequest(_message.Message):
    __slots__ = ("model", "version", "request_id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    request_id: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("record", "holders", "variants", "readers", "missing_ranks", "omitted")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    record: Record
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    variants: _containers.RepeatedScalarFieldContainer[str]
    readers: _containers.RepeatedCompositeFieldContainer[Holder]
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    omitted: int
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., variants: _Optional[_Iterable[str]] = ..., readers: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., missing_ranks: _Optional[_Iterable[int]] = ..., omitted: _Optional[int] = ...) -> None: ...

class FindRequest(_message.Message):
    __slots__ = ("name", "network", "seen_tag", "wait_seconds", "few", "follower")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    SEEN_TAG_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FEW_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    name: Name
    network: str
    seen_tag: str
    wait_seconds: float
    few: bool
    follower: Follower
    def __init__(self, name: _Optional[_Union[Name, _Mapping]] = ..., network: _Optional[str] = ..., seen_tag: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., few: bool = ..., follower: _Optional[_Union[Follower, _Mapping]] = ...) -> None: ...

class FindReply(_message.Message):
    __slots__ = ("version", "tag", "incomplete", "grants", "recovering")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    RECOVERING_FIELD_NUMBER: _ClassVar[int]
    version: Version
    tag: str
    incomplete: _containers.RepeatedCompositeFieldContainer[Version]
    grants: Grants
    recovering: bool
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., tag: _Optional[str] = ..., incomplete: _Optional[_Iterable[_Union[Version, _Mapping]]] = ..., grants: _Optional[_Union[Grants, _Mapping]] = ..., recovering: bool = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("name", "reader", "wants_members")
    NAME_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    WANTS_MEMBERS_FIELD_NUMBER: _ClassVar[int]
    name: Name
    reader: Holder
    wants_members: bool
    def __init__(self, name: _Optional[_Union[Name, _Mapping]] = ..., reader: _Optional[_Union[Holder, _Mapping]] = ..., wants_members: bool = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("reading", "members", "heartbeat_seconds", "grants", "rest_seconds")
    READING_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    REST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    reading: Reading
    members: _containers.RepeatedCompositeFieldContainer[Holder]
    heartbeat_seconds: float
    grants: Grants
    rest_seconds: float
    def __init__(self, reading: _Optional[_Union[Reading, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., heartbeat_seconds: _Optional[float] = ..., grants: _Optional[_Union[Grants, _Mapping]] = ..., rest_seconds: _Optional[float] = ...) -> None: ...

class NextRequest(_message.Message):
    __slots__ = ("model", "after", "after_stamp", "wait_seconds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    AFTER_STAMP_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    after: str
    after_stamp: int
    wait_seconds: float
    def __init__(self, model: _Optional[str] = ..., after: _Optional[str] = ..., after_stamp: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class NextReply(_message.Message):
    __slots__ = ("record", "after_stamp", "floor")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    AFTER_STAMP_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    record: Record
    after_stamp: int
    floor: int
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., after_stamp: _Optional[int] = ..., floor: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ListReply(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    def __init__(self, versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ...) -> None: ...

class Follower(_message.Message):
    __slots__ = ("client_id", "name", "model", "revision", "held", "wanted", "waits_after", "finished")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    WAITS_AFTER_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    client_id: str
    name: str
    model: str
    revision: int
    held: _containers.RepeatedCompositeFieldContainer[Held]
    wanted: _containers.RepeatedCompositeFieldContainer[Name]
    waits_after: int
    finished: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, client_id: _Optional[str] = ..., name: _Optional[str] = ..., model: _Optional[str] = ..., revision: _Optional[int] = ..., held: _Optional[_Iterable[_Union[Held, _Mapping]]] = ..., wanted: _Optional[_Iterable[_Union[Name, _Mapping]]] = ..., waits_after: _Optional[int] = ..., finished: _Optional[_Iterable[int]] = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("variant", "stamp")
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    variant: str
    stamp: int
    def __init__(self, variant: _Optional[str] = ..., stamp: _Optional[int] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("followers",)
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    followers: _containers.RepeatedCompositeFieldContainer[Follower]
    def __init__(self, followers: _Optional[_Iterable[_Union[Follower, _Mapping]]] = ...) -> None: ...

class FollowReply(_message.Message):
    __slots__ = ("heartbeat_seconds",)
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    heartbeat_seconds: float
    def __init__(self, heartbeat_seconds: _Optional[float] = ...) -> None: ...

class TallyRequest(_message.Message):
    __slots__ = ("claim", "count", "client_id", "wait_seconds", "connected_seconds")
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    claim: Claim
    count: int
    client_id: str
    wait_seconds: float
    connected_seconds: float
    def __init__(self, claim: _Optional[_Union[Claim, _Mapping]] = ..., count: _Optional[int] = ..., client_id: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., connected_seconds: _Optional[float] = ...) -> None: ...

class TallyReply(_message.Message):
    __slots__ = ("done", "retired", "finished", "awaited", "missing_ranks")
    DONE_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    done: bool
    retired: bool
    finished: int
    awaited: _containers.RepeatedScalarFieldContainer[str]
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, done: bool = ..., retired: bool = ..., finished: _Optional[int] = ..., awaited: _Optional[_Iterable[str]] = ..., missing_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class ConsultRequest(_message.Message):
    __slots__ = ("topic", "asker_id", "since", "wait_seconds")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    ASKER_ID_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    topic: _containers.RepeatedScalarFieldContainer[str]
    asker_id: str
    since: int
    wait_seconds: float
    def __init__(self, topic: _Optional[_Iterable[str]] = ..., asker_id: _Optional[str] = ..., since: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class ConsultReply(_message.Message):
    __slots__ = ("text", "since", "fresh", "failed", "turn")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    FRESH_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    since: int
    fresh: bool
    failed: bool
    turn: int
    def __init__(self, text: _Optional[bytes] = ..., since: _Optional[int] = ..., fresh: bool = ..., failed: bool = ..., turn: _Optional[int] = ...) -> None: ...

class PostRequest(_message.Message):
    __slots__ = ("topic", "asker_id", "began", "text")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    ASKER_ID_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    topic: _containers.RepeatedScalarFieldContainer[str]
    asker_id: str
    began: int
    text: bytes
    def __init__(self, topic: _Optional[_Iterable[str]] = ..., asker_id: _Optional[str] = ..., began: _Optional[int] = ..., text: _Optional[bytes] = ...) -> None: ...

class GrantRequest(_message.Message):
    __slots__ = ("model", "to_publish")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TO_PUBLISH_FIELD_NUMBER: _ClassVar[int]
    model: str
    to_publish: bool
    def __init__(self, model: _Optional[str] = ..., to_publish: bool = ...) -> None: ...

class Grants(_message.Message):
    __slots__ = ("grants", "owner", "drain_keys", "has_rules")
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    DRAIN_KEYS_FIELD_NUMBER: _ClassVar[int]
    HAS_RULES_FIELD_NUMBER: _ClassVar[int]
    grants: _containers.RepeatedCompositeFieldContainer[Grant]
    owner: str
    drain_keys: _containers.RepeatedScalarFieldContainer[str]
    has_rules: bool
    def __init__(self, grants: _Optional[_Iterable[_Union[Grant, _Mapping]]] = ..., owner: _Optional[str] = ..., drain_keys: _Optional[_Iterable[str]] = ..., has_rules: bool = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("model", "key", "seconds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    key: str
    seconds: float
    def __init__(self, model: _Optional[str] = ..., key: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("text", "began", "failed")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    began: int
    failed: int
    def __init__(self, text: _Optional[bytes] = ..., began: _Optional[int] = ..., failed: _Optional[int] = ...) -> None: ...

class Tombstone(_message.Message):
    __slots__ = ("stamp", "request_ids")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stamp: _Optional[int] = ..., request_ids: _Optional[_Iterable[str]] = ...) -> None: ...
