"""gRPC and allocator settings for moving 1 MiB messages fast."""

import functools

import numpy as np

from batchwire_proto.frames import FRAME_BYTES

SERVICE = "batchwire.v1.Batchwire"

MAX_REQUEST_BYTES = 4 * 2**20

Options = list[tuple[str, int | str]]

_LARGEST_HTTP2_FRAME = 2**24 - 1
_PING_MS = 20_000
_MAX_PENDING_CALLS = 20_000


def server_options(max_connections: int) -> Options:
    return [
        # On by default, which lets two servers share a port without a word.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.max_allowed_incoming_connections", max_connections),
        # Past this many, gRPC cancels calls at random, whoever made them. Its default is 1,000.
        ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
        # Pings find a trainer that vanished. One that only pauses still answers them.
        ("grpc.keepalive_time_ms", _PING_MS),
        ("grpc.keepalive_timeout_ms", _PING_MS),
        ("grpc.http2.ping_timeout_ms", _PING_MS),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def ping_seconds(timeout: float) -> float:
    """The seconds of silence before a client pings a server, and also its wait for the answer."""
    return min(_PING_MS / 1000, max(1, timeout / 3))


def client_options(window_bytes: int, timeout: float) -> Options:
    """Options for a channel that buffers up to `window_bytes` a stream."""
    ping_ms = int(1000 * ping_seconds(timeout))
    return [
        # Frames are small, but a schema holds vocabularies.
        ("grpc.max_receive_message_length", 256 * 2**20),
        ("grpc.http2.max_frame_size", _LARGEST_HTTP2_FRAME),
        ("grpc.http2.lookahead_bytes", window_bytes),
        # The probe would grow the window past the prefetch budget.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.experimental.tcp_read_chunk_size", FRAME_BYTES),
        ("grpc.experimental.tcp_min_read_chunk_size", FRAME_BYTES // 4),
        ("grpc.experimental.tcp_max_read_chunk_size", FRAME_BYTES),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_ms),
        ("grpc.http2.ping_timeout_ms", ping_ms),
        ("grpc.http2.max_pings_without_data", 0),
        # Despite its name, this is how long one attempt to connect may take.
        ("grpc.min_reconnect_backoff_ms", ping_ms),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Names are resolved before gRPC sees them, so `no_proxy` could not exempt any.
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        # The client retries by itself, from the exact row.
        ("grpc.enable_retries", 0),
        # Receive on the calling thread, which saves a thread switch for each frame.
        ("SingleThreadedUnaryStream", 1),
    ]


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each message's memory to the kernel, only to fault it in again.

    glibc raises its mmap and trim thresholds to fit the largest block freed so far, up to 32 MiB.
    The block is never touched, and other allocators are unaffected.
    """
    np.empty(31 * 2**20, np.uint8)
