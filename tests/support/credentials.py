"""A token, and certificates from two authorities."""

import trustme

from support.rows import save

TOKEN = "s3cret-token"
TLS = ["--tls-cert", "server.pem", "--tls-key", "server.key"]


def with_credentials(folder):
    """Writes them to `folder`, beside a dataset for them to guard."""
    save(folder / "private.parquet", {"id": [1, 2, 3]})
    (folder / "token").write_text(TOKEN + "\n")
    for prefix, authority in (("", trustme.CA()), ("other-", trustme.CA())):
        authority.cert_pem.write_to_path(folder / f"{prefix}ca.pem")
        for name in ("server", "client"):
            issued = authority.issue_cert("localhost")
            issued.cert_chain_pems[0].write_to_path(folder / f"{prefix}{name}.pem")
            issued.private_key_pem.write_to_path(folder / f"{prefix}{name}.key")
    return folder
