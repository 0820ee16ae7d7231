"""The public surface, and the package as a user installs it."""

import subprocess
import sys

import pytest

import batchwire
import batchwire_service
from support.processes import ROOT, run, succeed
from support.rows import save
from support.servers import FREE_PORTS, serve


def public(owner):
    return sorted(name for name in dir(owner) if not name.startswith("_"))


def test_the_public_names():
    assert set(public(batchwire)) - {"huggingface"} == set(batchwire.__all__)
    assert batchwire.__all__ == [
        "Arrays",
        "BatchwireError",
        "Dataset",
        "Loader",
        "Mixture",
        "Tensors",
        "find_executable_batch_size",
        "memory_stats",
        "send_to_device",
    ]
    assert batchwire_service.__all__ == ["local"]
    assert public(batchwire.Dataset) == ["classes", "fingerprint", "schema"]
    assert public(batchwire.Loader) == [
        "batch_at",
        "batch_sampler",
        "batch_size",
        "close",
        "dataset",
        "epoch",
        "load_state_dict",
        "repeated",
        "rewind",
        "sampler",
        "set_epoch",
        "state_dict",
        "stats",
    ]


@pytest.mark.parametrize(
    ("module", "absent"),
    [("batchwire", "torch fastapi"), ("batchwire_service.app.server", "torch batchwire")],
)
def test_importing_is_light(module, absent):
    loaded = succeed(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").split()
    assert not set(absent.split()) & set(loaded)


TRAINER = """
import sys, batchwire
dataset = batchwire.Dataset(sys.argv[1])
loader = batchwire.Loader(dataset, 2, collate_fn=batchwire.Arrays())
print([batch["id"].tolist() for batch in loader])
batchwire.Loader(dataset, 2)
"""


@pytest.mark.timeout(600)
def test_a_wheel_and_a_git_install_serve_and_feed_numpy(tmp_path):
    succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
    sources = list(tmp_path.glob("*.whl"))
    if (ROOT / ".git").exists():
        sources.append(f"git+{ROOT.as_uri()}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, command = tmp_path / "venv/bin/python", [tmp_path / "venv/bin/batchwire"]
    path = save(tmp_path / "t.parquet", {"id": [1, 2, 3]})
    pip = sys.executable, "-m", "pip", "--python", python
    for source in sources:
        pins = ["--constraint", ROOT / "requirements-dev.txt"]
        succeed(*pip, "install", "--no-compile", *pins, source, timeout=500)
        with serve(tmp_path, path, *FREE_PORTS, command=command) as server:
            done = run(python, "-c", TRAINER, server.address, cwd=tmp_path)
        assert done.stdout == "[[1, 2], [3]]\n"
        assert "pip install 'batchwire[torch]'" in done.stderr
        succeed(*pip, "uninstall", "--yes", "batchwire")
