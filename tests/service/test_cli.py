"""The command line, its settings and its messages."""

import json
import os
import pty
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import batchwire
from support.processes import eventually, succeed
from support.rows import save
from support.servers import (
    BATCHWIRE,
    FREE_PORTS,
    cli_output,
    free_port,
    get,
    run_cli,
    serve,
    serve_all,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHWIRE_CACHE_DIR", str(tmp_path / ".cache"))
    save(
        tmp_path / "t.parquet",
        {"id": [1, None], "tokens": [[1], [2, 3]], "text": ["[red]\x1b", None]},
    )
    return tmp_path


def assert_refused(done, *parts):
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert done.stderr.count("Error:") == 1
    for part in parts:
        assert part in done.stderr


def test_flags_overrule_variables_which_overrule_the_file(folder):
    save(folder / "year=2024/a.parquet", {"id": [1]})
    (folder / "conf").mkdir()
    (folder / "conf/b.toml").write_text(
        'port = 0\nhttp_port = 0\nmemory_limit = "1GiB"\ncache_limit = "1GiB"\n'
        '[datasets.filed]\npath = "../t.parquet"\ncolumns = ["id"]\n'
    )
    env = {
        "BATCHWIRE_MEMORY_LIMIT": "64MiB",
        "BATCHWIRE_CACHE_LIMIT": "3GiB",
        "BATCHWIRE_CONFIG": "conf/b.toml",
    }
    with serve(folder, "named=t.parquet", "year=2024", "--cache-limit", "5GiB", env=env) as server:
        answer = get(server, "/memory").json()
        assert (answer["budget"]["limit_bytes"], answer["cache"]["limit_bytes"]) == (
            2**26,
            5 * 2**30,
        )
        columns = {info["name"]: len(info["columns"]) for info in get(server, "/datasets").json()}
        assert columns == {"filed": 1, "named": 3, "year=2024": 1}


@pytest.mark.parametrize(
    ("arguments", "env", "config", "parts"),
    [
        ([], {}, None, ["Nothing to serve"]),
        (["absent.parquet"], {}, None, ["absent.parquet does not exist"]),
        (["*.arrow"], {}, None, ["matches no file"]),
        (["t.parquet", "t.parquet"], {}, None, ["NAME=PATH"]),
        (["t.parquet", "--memory-limit", "lots"], {}, None, ["--memory-limit", "512MiB"]),
        (["t.parquet", "--colour"], {}, None, ["--colour"]),
        (["t.parquet", "--cache-dir", "t.parquet/c"], {}, None, ["--cache-dir"]),
        (["t.parquet", "--config", "absent.toml"], {}, None, ["absent.toml"]),
        (
            ["t.parquet"],
            {"BATCHWIRE_PORT": "tcp://x:1"},
            None,
            ["BATCHWIRE_PORT", "enableServiceLinks"],
        ),
        (["t.parquet"], {}, "prot = 1", ["'prot' in batchwire.toml", "Did you mean 'port'"]),
        (["t.parquet"], {}, "port = ", ["not valid TOML", "line 1"]),
        ([], {}, "[datasets.a]\npath = 't.parquet'\ncolumn = []", ["'column' of dataset 'a'"]),
        ([], {}, "[datasets.a]\npath = 't.parquet'\ncolumns = ['di']", ["no column 'di'"]),
    ],
)
def test_bad_input_gets_one_clear_message(folder, arguments, env, config, parts):
    if config:
        (folder / "batchwire.toml").write_text(config + "\n")
    env = {"BATCHWIRE_PORT": "0", "BATCHWIRE_HTTP_PORT": "0", **env}
    assert_refused(run_cli("serve", *arguments, env=env), *parts)


@pytest.mark.parametrize("name", ["cut.parquet", "cut.arrow", "flipped.parquet", "flipped.arrow"])
def test_a_damaged_file_is_named(folder, name):
    options = {"write_page_checksum": True} if name.endswith("parquet") else {}
    path = save(folder / "data" / name, {"text": [str(i) for i in range(5000)]}, **options)
    data = path.read_bytes()
    path.write_bytes(data[:2000] + (b"" if "cut" in name else b"\xff" * 8 + data[2008:]))
    assert_refused(run_cli("serve", "data", *FREE_PORTS), str(path))
    assert not list(folder.glob(".cache/*.entry"))


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_taken_port_is_named(folder, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        done = run_cli("serve", "t.parquet", *FREE_PORTS, flag, port)
    assert_refused(done, f"Port {port}", f" {flag} ")


def test_a_terminal_shows_a_progress_bar(folder):
    save(folder / "big.parquet", {"id": np.arange(100_000)})
    ours, theirs = pty.openpty()
    command, shown = [*BATCHWIRE, "serve", "big.parquet", *FREE_PORTS], b""
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        while b"Ready" not in shown:
            shown += os.read(ours, 4096)
        process.terminate()
    os.close(ours)
    assert "Preparing big" in shown.decode()
    assert "━" in shown.decode()


def test_inspect_says_the_same_of_a_path_and_of_its_server(folder):
    report = json.loads(cli_output("inspect", "t.parquet", "--json", "--rows", 1))
    with serve(folder, "t.parquet", *FREE_PORTS) as server:
        assert json.loads(cli_output("inspect", server.address, "--json", "--rows", 1)) == report
    (dataset,) = report["datasets"]
    assert dataset["rows"] == 2
    assert dataset["first_rows"] == [{"id": 1, "tokens": [1], "text": "[red]\x1b"}]
    assert dataset["columns"][1]["tensors"] == [
        {"key": "tokens", "dtype": "int64", "shape": [None]},
        {"key": "tokens_mask", "dtype": "bool", "shape": [None]},
    ]


def test_inspect_prints_users_text_as_text(folder):
    shown = cli_output("inspect", "t.parquet", env={"COLUMNS": "200"})
    assert "int64 [B, *]" in shown
    assert r"[red]\u001b" in shown


def test_inspect_names_what_it_cannot_find(folder):
    address = f"127.0.0.1:{free_port()}"
    assert_refused(run_cli("inspect", address, "--timeout", 0.3), address)
    assert_refused(run_cli("inspect", "absent"), "absent does not exist")


def test_inspect_shows_a_dataset_with_no_rows_and_one_with_a_huge_row(folder):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 2, 3), np.float32))
    save(folder / "empty.arrow", {"x": tensors[:0]})
    save(folder / "huge.arrow", {"x": [bytes(2**22)]})
    for name, rows in (("empty", 0), ("huge", 1)):
        env = {"BATCHWIRE_MEMORY_LIMIT": "8MiB"}
        shown = cli_output("inspect", f"{name}.arrow", "--json", env=env)
        (report,) = json.loads(shown)["datasets"]
        assert report["rows"] == len(report["first_rows"]) == rows


def test_the_demo_learns(folder):
    shown = succeed(*BATCHWIRE, "demo")
    accuracies = [float(figure) for figure in re.findall(r"accuracy ([\d.]+)%", shown)]
    assert accuracies[0] < 20
    assert accuracies[-1] > 85
    assert "rows/s" in shown
    memory = shown.partition("/memory:\n")[2]
    assert re.match(
        r"  server +[\d.]+ MiB resident\n  buffers .+ of .+\n  cache +5\d.* MiB of", memory
    )
    assert len(memory.splitlines()) < 8


def test_a_transform_that_hangs_does_not_hold_up_the_exit(tmp_path):
    stuck = {"path": save(tmp_path / "a.parquet", {"x": [1]}), "transform": "user_transforms:stuck"}
    with serve_all(tmp_path, {"a": stuck}) as server, ThreadPoolExecutor(1) as pool:
        loader = batchwire.Loader(batchwire.Dataset(server.address, augment=True, timeout=1), 1)
        reading = pool.submit(list, loader)
        eventually(lambda: get(server, "/memory").json()["streams"])
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert isinstance(reading.exception(), batchwire.BatchwireError)


def test_a_fatal_error_is_json_too(tmp_path):
    options = *FREE_PORTS, "--log-format", "json"
    done = run_cli("serve", "nope.parquet", *options, cwd=tmp_path)
    last = [json.loads(line) for line in done.stderr.splitlines()][-1]
    assert (done.returncode, last["level"]) == (1, "CRITICAL")
    assert "nope.parquet does not exist" in last["message"]


def test_the_token_variable_overrules_a_token_file_in_the_config(tmp_path):
    (tmp_path / "batchwire.toml").write_text('token_file = "absent"')
    path, token = save(tmp_path / "a.parquet", {"x": [1]}), "from-the-variable-0123456789"
    with serve(tmp_path, path, *FREE_PORTS, env={"BATCHWIRE_TOKEN": token}) as server:
        assert len(batchwire.Dataset(server.address, token=token)) == 1
