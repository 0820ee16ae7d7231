"""Each refusal carries a reason beside its status."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import refusals
from batchwire_proto.errors import OptionError
from batchwire_service.api.aborting import translating
from batchwire_service.core import errors
from support.rows import save
from support.servers import FREE_PORTS, serve

TOKEN = (("authorization", "Bearer s3cret"),)


def refusal(address, request=b"", metadata=TOKEN):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream("/batchwire.v1.Batchwire/Read")(request, metadata=metadata))
    return caught.value.code().name, dict(caught.value.trailing_metadata()).get(refusals.KEY)


def read(name="t", count=1, length=1, **fields):
    request = pb.ReadRequest(
        selection=pb.Selection(dataset=name),
        order=pb.Order(version=1),
        runs=[pb.Runs(length=length, stride=length, count=count)],
        **fields,
    )
    return request.SerializeToString()


def test_a_server_gives_its_reasons(tmp_path):
    path = save(tmp_path / "t.arrow", {"blob": [b"x", bytes(2**24)]})
    flags = *FREE_PORTS, "--memory-limit", "16MiB"
    with serve(tmp_path, path, *flags, env={"BATCHWIRE_TOKEN": "s3cret"}) as server:
        address = server.address
        assert refusal(address, read(), ()) == ("UNAUTHENTICATED", "unauthenticated")
        assert refusal(address, read("absent")) == ("NOT_FOUND", "not-found")
        assert refusal(address, read(length=3)) == ("INVALID_ARGUMENT", "invalid")
        assert refusal(address, read(fingerprint="other")) == ("FAILED_PRECONDITION", "data")
        assert refusal(address, read(count=2)) == ("RESOURCE_EXHAUSTED", "limit")


@pytest.mark.parametrize(
    ("error", "code", "reason"),
    [
        (errors.FullError("full"), "RESOURCE_EXHAUSTED", "full"),
        (errors.LimitError("large"), "RESOURCE_EXHAUSTED", "limit"),
        (errors.PreparingError("t", 0.5), "UNAVAILABLE", "preparing"),
        (errors.StoppingError(), "UNAVAILABLE", "stopping"),
        (errors.NotReadyError("later"), "UNAVAILABLE", "unavailable"),
        (errors.UnreachableError("no store"), "UNAVAILABLE", "unavailable"),
        (errors.NotFoundError("none"), "NOT_FOUND", "not-found"),
        (errors.DataError("damaged"), "FAILED_PRECONDITION", "data"),
        (OptionError("wrong"), "INVALID_ARGUMENT", "invalid"),
        (KeyError("bug"), "INTERNAL", "internal"),
    ],
)
def test_each_error_has_a_reason_also_after_a_frame(error, code, reason):
    def fail(_, context):
        with translating(context):
            yield b"frame"
            raise error

    handlers = {"Read": grpc.unary_stream_rpc_method_handler(fail)}
    with ThreadPoolExecutor(1) as pool:
        service = grpc.method_handlers_generic_handler("batchwire.v1.Batchwire", handlers)
        server = grpc.server(pool, [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            assert refusal(f"127.0.0.1:{port}") == (code, reason)
        finally:
            server.stop(None).wait()
