"""The two distributions, as a user installs them: each alone, and one over the other."""

import shutil
import sys
import zipfile

import pytest

from batchwire_proto import VERSION
from support.environments import CLIENT, PINS, Environment, floors
from support.processes import ROOT, run, succeed
from support.rows import save
from support.servers import FREE_PORTS, serve

pytestmark = pytest.mark.timeout(600)

TRAINER = """
import sys, batchwire
dataset = batchwire.Dataset(*sys.argv[1:])
loader = batchwire.Loader(dataset, 2, collate_fn=batchwire.Arrays())
print([batch["id"].tolist() for batch in loader])
batchwire.Loader(dataset, 2)
"""


def build(project, folder, *flags):
    """Without flags, the wheel is made from the sdist."""
    succeed(sys.executable, "-m", "build", "--no-isolation", *flags, "-o", folder, project)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def whole_wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("whole"), "--wheel")


@pytest.fixture(scope="module")
def client_wheel(tmp_path_factory):
    return build(CLIENT, tmp_path_factory.mktemp("client"))


@pytest.fixture
def environment(tmp_path):
    return Environment.empty(tmp_path / "venv")


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("This is no clone")
    return f"git+{ROOT.as_uri()}"


def assert_feeds_numpy(environment, *dataset):
    done = run(environment.python, "-c", TRAINER, *dataset, cwd=environment.folder)
    assert done.stdout == "[[0, 1], [2, 3], [4]]\n", done.stderr
    assert "pip install 'torch>=2.6'" in done.stderr


def test_the_clients_wheel_is_the_whole_one_less_the_server(client_wheel, whole_wheel):
    def code(path):
        with zipfile.ZipFile(path) as wheel:
            return {e.filename: e.CRC for e in wheel.infolist() if ".dist-info/" not in e.filename}

    whole = code(whole_wheel)
    assert code(client_wheel) == {k: whole[k] for k in whole if not k.startswith("batchwire_serv")}
    assert client_wheel.name == f"batchwire_client-{VERSION}-py3-none-any.whl"


def test_a_wheel_and_a_git_install_serve_and_feed(environment, whole_wheel, git_url, tmp_path):
    path = save(tmp_path / "t.parquet", {"id": range(5)})
    environment.uv("install", *PINS, "--requirements", ROOT / "pyproject.toml")
    for source in (whole_wheel, git_url):
        environment.pip("install", "--no-compile", *PINS, source)
        with serve(tmp_path, path, *FREE_PORTS, command=environment.batchwire) as server:
            assert_feeds_numpy(environment, server.address)
        environment.uv("uninstall", "batchwire")


def test_the_client_alone_from_git_and_editable(environment, git_url, server):
    for source in ([f"{git_url}#subdirectory=client"], ["--editable", CLIENT]):
        environment.uv("install", *PINS, *source)
        installed = environment.versions().keys() - {"typing-extensions"}
        assert installed == {"batchwire-client", *floors(CLIENT)}
        assert_feeds_numpy(environment, server.address, "n5")
        assert run(environment.python, "-c", "import batchwire_service").returncode
        environment.uv("uninstall", "batchwire-client")


def test_both_work_together_or_the_server_names_the_remedy(
    environment, whole_wheel, client_wheel, tmp_path
):
    def refusal():
        done = run(*environment.batchwire, "--version")
        assert bool(done.returncode) == ("pip uninstall batchwire batchwire-client" in done.stderr)
        return done.stderr

    # Another commit, with the same version number.
    for folder in ("client", "proto"):
        shutil.copytree(ROOT / folder, tmp_path / "other" / folder)
    with (tmp_path / "other/proto/batchwire_proto/steps.py").open("a") as file:
        file.write("LATER = 1\n")
    other_wheel = build(tmp_path / "other/client", tmp_path / "other/dist", "--wheel")

    environment.uv("install", *PINS, whole_wheel)
    environment.uv("install", client_wheel)
    assert not refusal()
    environment.uv("install", other_wheel)
    assert "batchwire-client of another version" in refusal()
    environment.uv("install", "--reinstall-package", "batchwire", whole_wheel)
    assert not refusal()
    environment.uv("uninstall", "batchwire-client")
    assert "Uninstalling batchwire-client removes it" in refusal()
