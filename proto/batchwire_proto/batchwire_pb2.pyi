from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("dataset", "columns", "row_ids", "filters", "split", "augment", "weights", "balance", "shard", "split_by", "snapshot", "longest")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROW_IDS_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    AUGMENT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BALANCE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SPLIT_BY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    row_ids: bool
    filters: str
    split: Split
    augment: bool
    weights: str
    balance: str
    shard: ShardRequest
    split_by: str
    snapshot: str
    longest: str
    def __init__(self, dataset: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., row_ids: _Optional[bool] = ..., filters: _Optional[str] = ..., split: _Optional[_Union[Split, _Mapping]] = ..., augment: _Optional[bool] = ..., weights: _Optional[str] = ..., balance: _Optional[str] = ..., shard: _Optional[_Union[ShardRequest, _Mapping]] = ..., split_by: _Optional[str] = ..., snapshot: _Optional[str] = ..., longest: _Optional[str] = ...) -> None: ...

class ShardRequest(_message.Message):
    __slots__ = ("alone", "manifests", "key", "measure", "revise")
    ALONE_FIELD_NUMBER: _ClassVar[int]
    MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    REVISE_FIELD_NUMBER: _ClassVar[int]
    alone: bool
    manifests: bytes
    key: bytes
    measure: str
    revise: bool
    def __init__(self, alone: _Optional[bool] = ..., manifests: _Optional[bytes] = ..., key: _Optional[bytes] = ..., measure: _Optional[str] = ..., revise: _Optional[bool] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: float
    stop: float
    def __init__(self, start: _Optional[float] = ..., stop: _Optional[float] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("dataset", "preparing", "schema", "rows", "fingerprint", "row_bytes", "server_id", "rows_at_once", "types", "recognised", "sampled", "shard", "code", "skipped_rows", "order_version", "row_groups", "lineage", "longest", "landmarks")
    class LandmarksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    DATASET_FIELD_NUMBER: _ClassVar[int]
    PREPARING_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_AT_ONCE_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    RECOGNISED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROW_GROUPS_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FIELD_NUMBER: _ClassVar[int]
    LANDMARKS_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    preparing: Progress
    schema: bytes
    rows: int
    fingerprint: str
    row_bytes: float
    server_id: str
    rows_at_once: int
    types: str
    recognised: Recognised
    sampled: bool
    shard: Shard
    code: str
    skipped_rows: int
    order_version: int
    row_groups: RowGroups
    lineage: Lineage
    longest: LongestRow
    landmarks: _containers.ScalarMap[int, str]
    def __init__(self, dataset: _Optional[str] = ..., preparing: _Optional[_Union[Progress, _Mapping]] = ..., schema: _Optional[bytes] = ..., rows: _Optional[int] = ..., fingerprint: _Optional[str] = ..., row_bytes: _Optional[float] = ..., server_id: _Optional[str] = ..., rows_at_once: _Optional[int] = ..., types: _Optional[str] = ..., recognised: _Optional[_Union[Recognised, _Mapping]] = ..., sampled: _Optional[bool] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ..., code: _Optional[str] = ..., skipped_rows: _Optional[int] = ..., order_version: _Optional[int] = ..., row_groups: _Optional[_Union[RowGroups, _Mapping]] = ..., lineage: _Optional[_Union[Lineage, _Mapping]] = ..., longest: _Optional[_Union[LongestRow, _Mapping]] = ..., landmarks: _Optional[_Mapping[int, str]] = ...) -> None: ...

class LongestRow(_message.Message):
    __slots__ = ("length", "origin")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    length: int
    origin: str
    def __init__(self, length: _Optional[int] = ..., origin: _Optional[str] = ...) -> None: ...

class Lineage(_message.Message):
    __slots__ = ("lost", "renumbered", "is_found")
    LOST_FIELD_NUMBER: _ClassVar[int]
    RENUMBERED_FIELD_NUMBER: _ClassVar[int]
    IS_FOUND_FIELD_NUMBER: _ClassVar[int]
    lost: str
    renumbered: str
    is_found: bool
    def __init__(self, lost: _Optional[str] = ..., renumbered: _Optional[str] = ..., is_found: _Optional[bool] = ...) -> None: ...

class RowGroups(_message.Message):
    __slots__ = ("weights", "firsts", "window_bytes")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    weights: bytes
    firsts: bytes
    window_bytes: int
    def __init__(self, weights: _Optional[bytes] = ..., firsts: _Optional[bytes] = ..., window_bytes: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("index", "count", "files", "all_files", "stored_rows", "listing", "settings", "content", "manifest", "row_ids", "places", "versions")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    ALL_FILES_FIELD_NUMBER: _ClassVar[int]
    STORED_ROWS_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    ROW_IDS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    files: int
    all_files: int
    stored_rows: int
    listing: str
    settings: str
    content: str
    manifest: bytes
    row_ids: int
    places: _containers.RepeatedScalarFieldContainer[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., files: _Optional[int] = ..., all_files: _Optional[int] = ..., stored_rows: _Optional[int] = ..., listing: _Optional[str] = ..., settings: _Optional[str] = ..., content: _Optional[str] = ..., manifest: _Optional[bytes] = ..., row_ids: _Optional[int] = ..., places: _Optional[_Iterable[int]] = ..., versions: _Optional[_Iterable[int]] = ...) -> None: ...

class Recognised(_message.Message):
    __slots__ = ("layout", "version", "left_out", "left_out_count", "warnings")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_COUNT_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    layout: str
    version: str
    left_out: _containers.RepeatedScalarFieldContainer[str]
    left_out_count: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, layout: _Optional[str] = ..., version: _Optional[str] = ..., left_out: _Optional[_Iterable[str]] = ..., left_out_count: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("fraction", "ticks")
    FRACTION_FIELD_NUMBER: _ClassVar[int]
    TICKS_FIELD_NUMBER: _ClassVar[int]
    fraction: float
    ticks: int
    def __init__(self, fraction: _Optional[float] = ..., ticks: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("version", "shuffle", "seed", "epoch", "run_on", "group_by", "group_rows")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RUN_ON_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    GROUP_ROWS_FIELD_NUMBER: _ClassVar[int]
    version: int
    shuffle: bool
    seed: int
    epoch: int
    run_on: bool
    group_by: str
    group_rows: int
    def __init__(self, version: _Optional[int] = ..., shuffle: _Optional[bool] = ..., seed: _Optional[int] = ..., epoch: _Optional[int] = ..., run_on: _Optional[bool] = ..., group_by: _Optional[str] = ..., group_rows: _Optional[int] = ...) -> None: ...

class Runs(_message.Message):
    __slots__ = ("start", "length", "stride", "count")
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    start: int
    length: int
    stride: int
    count: int
    def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ..., stride: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("id", "host", "rank", "world_size", "process_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    host: str
    rank: int
    world_size: int
    process_id: int
    def __init__(self, id: _Optional[str] = ..., host: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., process_id: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("selection", "fingerprint", "order", "runs", "trainer", "batch_size", "compression", "types", "picks", "code", "sources")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    fingerprint: str
    order: Order
    runs: _containers.RepeatedCompositeFieldContainer[Runs]
    trainer: Trainer
    batch_size: int
    compression: str
    types: str
    picks: Picks
    code: str
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., fingerprint: _Optional[str] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., runs: _Optional[_Iterable[_Union[Runs, _Mapping]]] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., batch_size: _Optional[int] = ..., compression: _Optional[str] = ..., types: _Optional[str] = ..., picks: _Optional[_Union[Picks, _Mapping]] = ..., code: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("selection", "fingerprint", "types", "code", "seed", "first_row")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    fingerprint: str
    types: str
    code: str
    seed: int
    first_row: int
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., fingerprint: _Optional[str] = ..., types: _Optional[str] = ..., code: _Optional[str] = ..., seed: _Optional[int] = ..., first_row: _Optional[int] = ...) -> None: ...

class Picks(_message.Message):
    __slots__ = ("indices", "laps", "places", "first_row", "shard", "frame_bytes", "sources", "count", "follow_order")
    INDICES_FIELD_NUMBER: _ClassVar[int]
    LAPS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    FRAME_BYTES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_ORDER_FIELD_NUMBER: _ClassVar[int]
    indices: bytes
    laps: bytes
    places: bytes
    first_row: int
    shard: int
    frame_bytes: int
    sources: bytes
    count: int
    follow_order: bool
    def __init__(self, indices: _Optional[bytes] = ..., laps: _Optional[bytes] = ..., places: _Optional[bytes] = ..., first_row: _Optional[int] = ..., shard: _Optional[int] = ..., frame_bytes: _Optional[int] = ..., sources: _Optional[bytes] = ..., count: _Optional[int] = ..., follow_order: _Optional[bool] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("rows", "remaining_bytes", "server_seconds", "body")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REMAINING_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    rows: int
    remaining_bytes: int
    server_seconds: float
    body: bytes
    def __init__(self, rows: _Optional[int] = ..., remaining_bytes: _Optional[int] = ..., server_seconds: _Optional[float] = ..., body: _Optional[bytes] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Transports(_message.Message):
    __slots__ = ("key", "socket_port", "unix_socket")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PORT_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    socket_port: int
    unix_socket: str
    def __init__(self, key: _Optional[bytes] = ..., socket_port: _Optional[int] = ..., unix_socket: _Optional[str] = ...) -> None: ...

class DeliverRequest(_message.Message):
    __slots__ = ("read", "ticket")
    READ_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    read: ReadRequest
    ticket: bytes
    def __init__(self, read: _Optional[_Union[ReadRequest, _Mapping]] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class DeliverResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TrainerReport(_message.Message):
    __slots__ = ("trainer", "dataset", "epoch", "device", "host_rss_bytes", "pinned_bytes", "buffered_bytes", "device_allocated_bytes", "device_reserved_bytes", "device_total_bytes", "rows_per_second", "bytes_per_second", "wait_fraction", "verdict", "selection", "batches", "idle_seconds", "waiting_seconds", "finished", "failure")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_RSS_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFERED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    WAIT_FRACTION_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    trainer: Trainer
    dataset: str
    epoch: int
    device: str
    host_rss_bytes: int
    pinned_bytes: int
    buffered_bytes: int
    device_allocated_bytes: int
    device_reserved_bytes: int
    device_total_bytes: int
    rows_per_second: float
    bytes_per_second: float
    wait_fraction: float
    verdict: str
    selection: str
    batches: int
    idle_seconds: float
    waiting_seconds: float
    finished: bool
    failure: str
    def __init__(self, trainer: _Optional[_Union[Trainer, _Mapping]] = ..., dataset: _Optional[str] = ..., epoch: _Optional[int] = ..., device: _Optional[str] = ..., host_rss_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., buffered_bytes: _Optional[int] = ..., device_allocated_bytes: _Optional[int] = ..., device_reserved_bytes: _Optional[int] = ..., device_total_bytes: _Optional[int] = ..., rows_per_second: _Optional[float] = ..., bytes_per_second: _Optional[float] = ..., wait_fraction: _Optional[float] = ..., verdict: _Optional[str] = ..., selection: _Optional[str] = ..., batches: _Optional[int] = ..., idle_seconds: _Optional[float] = ..., waiting_seconds: _Optional[float] = ..., finished: _Optional[bool] = ..., failure: _Optional[str] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
