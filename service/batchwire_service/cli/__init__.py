"""The `batchwire` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from batchwire_proto import VERSION
from batchwire_proto.errors import BatchwireError

_EXIT_SECONDS = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(metavar: str, text: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text}  [default: {default}]", show_default=False)


CacheDir = Annotated[str | None, _option("DIR", "Where prepared data is kept.", "the user's cache")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a server.")]
TlsCa = Annotated[Path | None, typer.Option(help="Connect with TLS, trusting this certificate.")]
TlsCert = Annotated[Path | None, typer.Option(help="This client's certificate, for mutual TLS.")]
TlsKey = Annotated[Path | None, typer.Option(help="Its private key.")]


def _tls(ca: Path | None, cert: Path | None, key: Path | None) -> dict[str, Path] | None:
    given = {"ca": ca, "cert": cert, "key": key}
    return {name: path for name, path in given.items() if path} or None


def _print_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Stream training data from this machine to trainers on others."""


@app.command()
def serve(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]PATH...",
            help="Files, folders, quoted globs, s3:// URLs or python:module:function.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(envvar="BATCHWIRE_CONFIG", help="A TOML file.  [default: ./batchwire.toml]"),
    ] = None,
    host: Annotated[str | None, _option("HOST", "The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[str | None, _option("PORT", "For gRPC. 0 picks a free one.", "50051")] = None,
    http_port: Annotated[
        str | None, _option("PORT", "For HTTP. 0 picks a free one.", "8000")
    ] = None,
    socket_port: Annotated[
        str | None, _option("PORT", "Also offer frames over a plain socket.", "off")
    ] = None,
    shard: Annotated[
        str | None, _option("I/N", "Serve part I, from 0, of N parts of each dataset.", "all")
    ] = None,
    cache_dir: CacheDir = None,
    cache_limit: Annotated[str | None, _option("SIZE", "Disk for the cache.", "100GiB")] = None,
    memory_limit: Annotated[
        str | None,
        _option("SIZE", "Memory for buffers and workers.", "half the cgroup's, or 2GiB and up"),
    ] = None,
    max_streams: Annotated[str | None, _option("N", "Streams open at once.", "256")] = None,
    max_batch_size: Annotated[str | None, _option("N", "Rows in a batch.", "16777216")] = None,
    token_file: Annotated[str | None, _option("FILE", "The token.", "BATCHWIRE_TOKEN")] = None,
    tls_cert: Annotated[str | None, _option("FILE", "A PEM certificate.", "no TLS")] = None,
    tls_key: Annotated[str | None, _option("FILE", "Its private key.", "no TLS")] = None,
    tls_client_ca: Annotated[
        str | None, _option("FILE", "Require clients' certificates.", "off")
    ] = None,
    no_auth: Annotated[bool | None, typer.Option("--no-auth", help="Let anyone connect.")] = None,
    log_format: Annotated[str | None, _option("text|json", "The log's format.", "text")] = None,
) -> None:
    """Prepare datasets and serve them.

    Each option is also a BATCHWIRE_* variable and a key in the TOML file.
    """
    flags = {key: value for key, value in locals().items() if key not in ("paths", "config")}
    from batchwire_service.app import console
    from batchwire_service.app.server import Server
    from batchwire_service.config import loading

    options, datasets = loading.load(paths or [], config, flags)
    console.start_logging(logging.INFO, options.log_format)
    log, status = logging.getLogger(__name__), 1
    try:
        server = Server(options, datasets)
        with console.progress_bars(wanted=options.log_format == "text") as watch:
            server.run(watch, lambda: log.info("Ready."), linger=True)
        status = 0
    except BatchwireError as error:
        if options.log_format == "text":
            raise
        log.critical("%s", error)
        sys.exit(status)
    finally:
        # Python waits for every worker at exit, even one in a transform or a request that hangs.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        last_resort.daemon = True
        last_resort.start()


@app.command()
def inspect(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PATH|ADDRESS",
            help="A path, an s3:// URL, or servers with commas between them.",
        ),
    ],
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 5,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cache_dir: CacheDir = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    timeout: Timeout = 5,
) -> None:
    """Show the columns, the tensors that they become and the first rows."""
    from batchwire_service.cli import inspection

    inspection.run(source, rows, json, cache_dir, _tls(tls_ca, tls_cert, tls_key), timeout)


@app.command()
def bench(
    address: Annotated[str, typer.Argument(help="A server, or several with commas between them.")],
    name: Annotated[str | None, typer.Argument(help="The dataset, if there are several.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a batch.")] = 256,
    seconds: Annotated[float, typer.Option(min=0, help="How long to read.")] = 5,
    transport: Annotated[
        str, typer.Option(metavar="auto|grpc|socket|shared_memory", help="How rows travel.")
    ] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    timeout: Timeout = 5,
) -> None:
    """Measure what this machine can pull from a server."""
    from batchwire._data.parts import open_part
    from batchwire_service.cli import benchmark

    logging.getLogger("batchwire").setLevel(logging.ERROR)
    given, tls = address.split(","), _tls(tls_ca, tls_cert, tls_key)
    dataset, part = open_part(given, name, tls, timeout, augment=True, transport=transport)
    benchmark.run(dataset, part, batch_size, seconds, json)


@app.command()
def demo() -> None:
    """Serve generated data, train a small model on it and show /memory."""
    from batchwire_service.cli import demonstration

    demonstration.run()


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Data may have characters that the terminal's encoding lacks.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        app(prog_name="batchwire")
    except BatchwireError as error:
        sys.exit(f"Error: {error}")
