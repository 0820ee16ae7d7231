"""Settings of access and memory that the server works out, or refuses, before it listens."""

import pytest

from batchwire_proto.errors import OptionError
from batchwire_service.api.access import Access
from batchwire_service.config import loading
from batchwire_service.core import machine
from support.credentials import TLS, TOKEN, with_credentials
from support.servers import FREE_PORTS, run_cli


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_credentials(tmp_path_factory.mktemp("access"))


def test_it_refuses_to_listen_in_the_open(folder, monkeypatch):
    done = run_cli("serve", "private.parquet", *FREE_PORTS, "--host", "0.0.0.0", *TLS, cwd=folder)
    assert (done.returncode, "--no-auth" in done.stderr) == (1, True)
    monkeypatch.chdir(folder)
    mutual = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "ca.pem"}
    for allowed in ({"token": TOKEN}, {"no_auth": True}, mutual):
        options = loading.server_settings(allowed)
        assert Access.of(options).refuse_open("0.0.0.0", options) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tls_cert": "server.pem"}, "both --tls-cert and --tls-key"),
        (
            {"tls_cert": "server.pem", "tls_key": "client.key"},
            "certificate and its unencrypted key",
        ),
        (
            {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "token"},
            "--tls-client-ca",
        ),
        ({"token_file": "absent"}, "Cannot read absent, given as --token-file"),
        ({"token": " "}, "printable ASCII"),
    ],
)
def test_bad_access_settings_are_named(folder, monkeypatch, flags, message):
    monkeypatch.chdir(folder)
    with pytest.raises(OptionError, match=message):
        Access.of(loading.server_settings(flags))


def test_the_memory_limit_follows_the_cgroup(monkeypatch):
    monkeypatch.setattr(machine, "cgroup_limit", lambda: 2**30)
    assert loading.server_settings({}).memory_limit == 2**29
