"""A failed call becomes an exception by its reason or its code, whatever its message says."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from batchwire import Dataset
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, ServerFullError, StaleTicketError, UnavailableError
from batchwire._net.security import Security
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import refusals
from batchwire_proto.channel import SERVICE
from batchwire_proto.errors import BatchwireError, OptionError

MISLEADING = "RST_STREAM, --max-streams, CERTIFICATE_VERIFY_FAILED, message larger than max"


def refusing(code, reason=None, certificate=None):
    """A server that ends every List call in this way."""

    def refuse(_, context):
        context.set_trailing_metadata([(refusals.KEY, reason)] if reason else [])
        context.abort(grpc.StatusCode[code], MISLEADING)

    return answering("List", refuse, certificate)


@contextlib.contextmanager
def answering(method, answer, certificate=None):
    """The port of a server that has just one method."""
    handlers = {method: grpc.unary_unary_rpc_method_handler(answer)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(SERVICE, handlers)])
        if certificate:
            pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


def failure(port, name="localhost", tls=None):
    endpoint = Endpoint(f"127.0.0.1:{port}", f"{name}:{port}", Security(None, tls), 20)
    with pytest.raises(BatchwireError) as caught:
        endpoint.start("List", pb.ListRequest(), 20, Cancellation())[1]()
    return caught.value


@pytest.mark.parametrize(
    ("code", "reason", "kind"),
    [
        ("RESOURCE_EXHAUSTED", "full", ServerFullError),
        ("RESOURCE_EXHAUSTED", "limit", BatchwireError),
        ("RESOURCE_EXHAUSTED", None, UnavailableError),
        ("ABORTED", "ticket", StaleTicketError),
        ("INVALID_ARGUMENT", "invalid", OptionError),
        ("UNAVAILABLE", "stopping", UnavailableError),
        ("UNAVAILABLE", "from-a-later-release", UnavailableError),
        ("INTERNAL", "internal", BatchwireError),
        ("INTERNAL", None, UnavailableError),
        ("UNKNOWN", None, UnavailableError),
        ("PERMISSION_DENIED", None, BatchwireError),
    ],
)
def test_the_reason_decides_and_else_the_code(code, reason, kind):
    with refusing(code, reason) as port:
        error = failure(port)
    assert (type(error), str(error)) == (kind, MISLEADING)


def test_another_grpc_service_is_told_apart():
    with refusing("UNIMPLEMENTED") as port:
        assert "is not a batchwire server" in str(failure(port))


def test_an_older_server_must_be_upgraded_first():
    described = pb.Description(dataset="old", rows=1, fingerprint="f").SerializeToString()
    with (
        answering("Describe", lambda *_: described) as port,
        pytest.raises(BatchwireError, match=r"older than this client\. Upgrade the server first"),
    ):
        Dataset(f"127.0.0.1:{port}")


@pytest.mark.parametrize("name", ["data.test", "data.test.", "a.pods.test", "127.0.0.1"])
def test_a_proxy_with_a_good_certificate_and_no_server_is_waited_for(tmp_path, name):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    certificate = authority.issue_cert("data.test", "*.pods.test", "127.0.0.1")
    with refusing("UNAVAILABLE", certificate=certificate) as port:
        error = failure(port, name, ca)
        assert (type(error), str(error)) == (UnavailableError, MISLEADING)
        for wrong in failure(port, "other.test", ca), failure(port, name, True):
            assert str(wrong).startswith("The certificate of")
    assert type(failure(port, name, ca)) is UnavailableError


def test_the_roots_that_grpc_is_told_to_trust_are_trusted(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    with refusing("UNAVAILABLE", certificate=authority.issue_cert("localhost")) as port:
        security, address = Security(None, True), ("127.0.0.1", port)
        assert security.certificate_fault(address, "localhost")
        monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(ca))
        assert security.certificate_fault(address, "localhost") is None
