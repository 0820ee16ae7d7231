"""The files that deploy the server: valid, and in agreement with each other and with it."""

import json
import re
import shutil
import socket
import sys
from pathlib import PurePosixPath

import kubernetes_validate
import pytest
import yaml

from batchwire import Dataset
from batchwire_service.config.loading import server_settings
from batchwire_service.config.server import Settings
from support.manifests import (
    BASE,
    DEPLOY,
    VERSIONS,
    container_of,
    labels_of,
    named,
    pod_of,
    read,
    size,
    validate,
    variables_of,
)
from support.processes import ROOT, run, succeed
from support.rows import save
from support.servers import FREE_PORTS, free_port, get, serve

DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^(?:ENV|   ) ([A-Z_]+)=(\S+)", DOCKERFILE, re.MULTILINE))
PORTS = {
    "grpc": Settings.model_fields["port"].default,
    "socket": 50052,
    "http": Settings.model_fields["http_port"].default,
}
KUSTOMIZATION = read(BASE / "kustomization.yaml")
FILES = [*(BASE / name for name in KUSTOMIZATION["resources"]), DEPLOY / "example-job.yaml"]
MANIFESTS = {manifest["kind"]: manifest for manifest in map(read, FILES)}
DEPLOYMENT, SERVICE, JOB = MANIFESTS["Deployment"], MANIFESTS["Service"], MANIFESTS["Job"]
COMPOSE = read(DEPLOY / "compose.yaml")["services"]["batchwire"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with the Deployment's arguments and variables, and its volumes in a folder."""
    folder = tmp_path_factory.mktemp("pod")
    env = {
        name: value.replace("/", f"{folder}/", 1)
        for name, value in variables_of(DEPLOYMENT).items()
    }
    save(folder / "data/part.parquet", {"id": range(2048)})
    token = folder / env["BATCHWIRE_TOKEN_FILE"]
    token.parent.mkdir(parents=True)
    token.write_text("secret\n")
    assert container_of(DEPLOYMENT)["args"] == ["serve"]
    with serve(folder, *FREE_PORTS, "--socket-port", 0, env=env) as served:
        # The log is JSON, so a quote ends the URL.
        served.url = served.url.partition('"')[0]
        yield served


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_manifests_match_the_kubernetes_schemas(path, version):
    validate(read(path), version)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("kubernetes/deployment.yaml", "readOnlyRootFilesystem", "readOnlyRootFileSystem"),
        ("kubernetes/deployment.yaml", "containerPort: 8000", "containerPort: web"),
        ("kubernetes/service.yaml", "clusterIP", "clusterIp"),
        ("kubernetes/autoscaler.yaml", "averageUtilization", "averageUtilisation"),
        ("kubernetes/disruption-budget.yaml", "maxUnavailable", "maxUnavailible"),
        ("example-job.yaml", "enableServiceLinks", "enableServiceLink"),
    ],
)
def test_a_misspelt_field_or_wrong_type_fails(name, right, wrong):
    manifest = yaml.safe_load((DEPLOY / name).read_text().replace(right, wrong))
    with pytest.raises(kubernetes_validate.ValidationError) as caught:
        validate(manifest)
    assert repr(wrong.split()[-1]) in caught.value.message


def test_the_kustomization_lists_every_manifest_and_names_the_image():
    listed = [*KUSTOMIZATION["resources"], "kustomization.yaml"]
    assert sorted(listed) == sorted(path.name for path in BASE.iterdir())
    assert list(named(KUSTOMIZATION["images"])) == [container_of(DEPLOYMENT)["image"]]


def test_selectors_choose_the_servers_and_not_the_trainers():
    for selector in [
        SERVICE["spec"]["selector"],
        DEPLOYMENT["spec"]["selector"]["matchLabels"],
        MANIFESTS["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        pod_of(DEPLOYMENT)["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ]:
        assert selector.items() <= labels_of(DEPLOYMENT).items()
        assert not selector.items() <= labels_of(JOB).items()


def test_the_autoscaler_owns_the_replicas_and_a_disruption_leaves_one():
    scaler = MANIFESTS["HorizontalPodAutoscaler"]["spec"]
    target = {key: DEPLOYMENT[key] for key in ("apiVersion", "kind")}
    assert scaler["scaleTargetRef"] == {**target, "name": DEPLOYMENT["metadata"]["name"]}
    assert "replicas" not in DEPLOYMENT["spec"]
    assert scaler["minReplicas"] > MANIFESTS["PodDisruptionBudget"]["spec"]["maxUnavailable"]
    for metric in scaler["metrics"]:
        assert metric["resource"]["name"] in container_of(DEPLOYMENT)["resources"]["requests"]


def test_ports_are_the_servers_own():
    assert {p["name"]: p["containerPort"] for p in container_of(DEPLOYMENT)["ports"]} == PORTS
    # A headless Service maps no ports: clients dial the pods.
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert {p["targetPort"]: p["port"] for p in SERVICE["spec"]["ports"]} == PORTS
    assert container_of(JOB)["args"] == [f"{SERVICE['metadata']['name']}:{PORTS['grpc']}"]
    assert f"\nEXPOSE {' '.join(map(str, PORTS.values()))}\n" in DOCKERFILE
    assert COMPOSE["environment"]["BATCHWIRE_SOCKET_PORT"] == str(PORTS["socket"])
    assert [int(p.rpartition(":")[2]) for p in COMPOSE["ports"]] == list(PORTS.values())


def test_every_variable_is_a_setting():
    known = {f"BATCHWIRE_{name.upper()}" for name in [*Settings.model_fields, "paths", "config"]}
    for path in [ROOT / "Dockerfile", ROOT / "docs/operating/deploy.md", *DEPLOY.rglob("*.*")]:
        if path.suffix != ".pyc":
            assert set(re.findall(r"BATCHWIRE_[A-Z_]+", path.read_text())) <= known, path


def test_the_pods_settings_fit_its_volumes(monkeypatch):
    for name, value in {**IMAGE_ENV, **variables_of(DEPLOYMENT)}.items():
        if name.startswith("BATCHWIRE_"):
            monkeypatch.setenv(name, value)
    settings = server_settings({})
    volumes = named(pod_of(DEPLOYMENT)["volumes"])
    mounts = {
        mount["name"]: PurePosixPath(mount["mountPath"])
        for mount in container_of(DEPLOYMENT)["volumeMounts"]
    }
    assert settings.host == "0.0.0.0"
    assert [settings.port, settings.socket_port, settings.http_port] == list(PORTS.values())
    assert variables_of(DEPLOYMENT)["BATCHWIRE_PATHS"] == f"train={mounts['data']}"
    assert settings.token_file == mounts["token"] / volumes["token"]["secret"]["items"][0]["path"]
    assert settings.cache_limit < size(volumes["cache"]["emptyDir"]["sizeLimit"])
    for name in "BATCHWIRE_CACHE_DIR", "HOME", "TMPDIR", "HF_HOME":
        assert PurePosixPath(IMAGE_ENV[name]).is_relative_to(mounts["cache"])


def test_both_sides_read_one_secret_and_no_token_is_committed():
    secret = named(pod_of(DEPLOYMENT)["volumes"])["token"]["secret"]
    name, key = secret["secretName"], secret["items"][0]["key"]
    source = named(container_of(JOB)["env"])["BATCHWIRE_TOKEN"]["valueFrom"]
    assert source == {"secretKeyRef": {"name": name, "key": key}}
    assert (
        f"secret generic {name} --from-file={key}="
        in (ROOT / "docs/operating/deploy.md").read_text()
    )
    assert "Secret" not in MANIFESTS
    assert "secretGenerator" not in KUSTOMIZATION
    assert COMPOSE["environment"]["BATCHWIRE_TOKEN"].startswith("${BATCHWIRE_TOKEN:?")


@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_pods_are_confined(kind):
    pod, container = pod_of(MANIFESTS[kind]), container_of(MANIFESTS[kind])
    user = pod["securityContext"]
    assert user["runAsNonRoot"]
    assert f"\nUSER {user['runAsUser']}:{user['runAsGroup']}\n" in DOCKERFILE
    assert pod["enableServiceLinks"] is False
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert "memory" in container["resources"]["limits"]
    assert named(container["volumeMounts"]).keys() == named(pod["volumes"]).keys()


@pytest.mark.parametrize(
    ("probe", "route"), [("startup", "/health"), ("liveness", "/health"), ("readiness", "/ready")]
)
def test_probes_pass_without_the_token(server, probe, route):
    assert container_of(DEPLOYMENT)[f"{probe}Probe"]["httpGet"] == {"path": route, "port": "http"}
    assert get(server, route).status_code == 200
    assert get(server, "/memory").status_code == 401


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="There is no IPv6")
@pytest.mark.parametrize("host", [IMAGE_ENV["BATCHWIRE_HOST"], "::"])
def test_every_port_of_the_image_answers_in_both_families(tmp_path, host):
    save(tmp_path / "a.parquet", {"id": range(3)})
    env = {"BATCHWIRE_HOST": host, "BATCHWIRE_TOKEN": "secret"}
    with serve(tmp_path, "a.parquet", *FREE_PORTS, "--socket-port", 0, env=env) as served:
        port, http_port = (each.rpartition(":")[2] for each in (served.address, served.url))
        for loopback in ("127.0.0.1", "[::1]"):
            served.url = f"http://{loopback}:{http_port}"
            assert [get(served, route).status_code for route in ("/health", "/ready")] == [200, 200]
            dataset = Dataset(f"{loopback}:{port}", token="secret", transport="socket")
            assert [int(row["id"]) for row in dataset] == [0, 1, 2]
        check = sys.executable, DEPLOY / "healthcheck.py"
        succeed(*check, env={**env, "BATCHWIRE_HTTP_PORT": http_port})


def test_the_example_job_reads_its_share_without_torch(server):
    world_size = variables_of(JOB)["WORLD_SIZE"]
    assert int(world_size) == JOB["spec"]["completions"] == JOB["spec"]["parallelism"]
    env = {"BATCHWIRE_TOKEN": "secret", "RANK": "1", "WORLD_SIZE": world_size}
    script = "import sys; sys.modules['torch'] = None\n" + container_of(JOB)["command"][-1]
    printed = succeed(sys.executable, "-c", script, server.address, env=env)
    assert printed.splitlines() == [f"epoch {epoch}: 4 steps" for epoch in range(3)]


def test_the_health_check_follows_the_port(server):
    command = sys.executable, DEPLOY / "healthcheck.py"
    succeed(*command, env={"BATCHWIRE_HTTP_PORT": server.url.rpartition(":")[2]})
    failed = run(*command, env={"BATCHWIRE_HTTP_PORT": str(free_port())})
    assert failed.returncode == 1
    assert failed.stderr.startswith("/health did not answer")


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not on PATH")
def test_kustomize_renders_valid_manifests():
    rendered = list(yaml.safe_load_all(succeed("kubectl", "kustomize", BASE)))
    assert {manifest["kind"] for manifest in rendered} == MANIFESTS.keys() - {"Job"}
    for manifest in rendered:
        validate(manifest)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_compose_accepts_the_file_only_with_a_token(tmp_path):
    command = "docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"
    env = {"DATA": str(tmp_path), "BATCHWIRE_TOKEN": "secret"}
    service = json.loads(succeed(*command, env=env))["services"]["batchwire"]
    assert service["read_only"]
    assert service["build"]["context"] == str(ROOT)
    assert [volume["target"] for volume in service["volumes"]] == ["/data", "/cache"]
    refused = run(*command, env={**env, "BATCHWIRE_TOKEN": ""})
    assert refused.returncode != 0
    assert "BATCHWIRE_TOKEN" in refused.stderr
