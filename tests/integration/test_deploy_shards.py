"""The files that deploy shards: valid, and a whole dataset when their servers run together."""

import contextlib
import json
import shutil

import pytest
import yaml

from batchwire import Dataset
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
from support.processes import succeed
from support.rows import save
from support.servers import FREE_PORTS, serve

SHARDS = DEPLOY / "shards"
COMPOSE = DEPLOY / "compose-shards.yaml"


def patched(base, patch):
    """What Kustomize makes of a JSON patch, so that these tests need no kubectl."""
    manifest = read(BASE / base)
    for step in read(SHARDS / patch):
        *parents, key = (part.replace("~1", "/") for part in step["path"].split("/")[1:])
        node = manifest
        for parent in parents:
            node = node[int(parent) if isinstance(node, list) else parent]
        key = int(key) if key.isdigit() else key
        if step["op"] == "test":
            assert node[key] == step["value"]
        elif step["op"] == "remove":
            del node[key]
        elif key == "-":
            node.append(step["value"])
        else:
            node[key] = step["value"]
    return manifest


def stateful_set():
    made = patched("deployment.yaml", "statefulset.yaml")
    shard = named(container_of(made)["env"])["BATCHWIRE_SHARD"]
    shard["value"] = shard["value"].replace("/N", f"/{made['spec']['replicas']}")
    return made


SET, SERVICE = stateful_set(), patched("service.yaml", "service.yaml")


@pytest.mark.parametrize("version", VERSIONS)
def test_the_patched_manifests_match_the_kubernetes_schemas(version):
    validate(SET, version)
    validate(SERVICE, version)


def test_shards_prepare_at_once_where_a_loader_can_see_them():
    assert SET["spec"]["podManagementPolicy"] == "Parallel"
    assert SET["spec"]["serviceName"] == SERVICE["metadata"]["name"]
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert SERVICE["spec"]["publishNotReadyAddresses"]


def test_each_pod_has_a_cache_volume_that_it_can_write_and_that_fits():
    (claim,) = SET["spec"]["volumeClaimTemplates"]
    volumes = [claim["metadata"]["name"], *named(pod_of(SET)["volumes"])]
    assert sorted(volumes) == sorted(named(container_of(SET)["volumeMounts"]))
    limit = variables_of(SET)["BATCHWIRE_CACHE_LIMIT"]
    assert size(limit) < size(claim["spec"]["resources"]["requests"]["storage"])
    user = pod_of(SET)["securityContext"]
    assert user["fsGroup"] == user["runAsGroup"]


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not on PATH")
def test_kustomize_renders_two_of_that_stateful_set_and_no_autoscaler():
    text = succeed("kubectl", "kustomize", DEPLOY / "shards-replicated")
    service, first, second, budget = yaml.safe_load_all(text.replace(":latest", ""))
    assert (service, first) == (SERVICE, SET)
    assert budget == read(BASE / "disruption-budget.yaml")
    assert second["metadata"]["name"] != first["metadata"]["name"]
    assert second["spec"] == json.loads(json.dumps(SET["spec"]).replace('"first"', '"second"'))
    for own, other in (first, second), (second, first):
        assert service["spec"]["selector"].items() <= labels_of(own).items()
        assert budget["spec"]["selector"]["matchLabels"].items() <= labels_of(own).items()
        assert own["spec"]["selector"]["matchLabels"].items() <= labels_of(own).items()
        assert not own["spec"]["selector"]["matchLabels"].items() <= labels_of(other).items()


def variables_in_pod(ordinal):
    """As the kubelet works them out: `$(NAME)` is a variable that comes earlier."""
    fields, env = {"metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal)}, {}
    for item in container_of(SET)["env"]:
        value = item.get("value") or fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        for name, earlier in env.items():
            value = value.replace(f"$({name})", earlier)
        env[item["name"]] = value
    return env


def test_servers_with_the_pods_variables_are_the_whole_dataset(tmp_path):
    for file in range(6):
        save(tmp_path / f"data/{file}.parquet", {"id": range(5 * file, 5 * file + 5)})
    (tmp_path / "etc/batchwire").mkdir(parents=True)
    (tmp_path / "etc/batchwire/token").write_text("secret\n")
    with contextlib.ExitStack() as stack:
        addresses = []
        for ordinal in range(SET["spec"]["replicas"]):
            env = variables_in_pod(ordinal)
            for name in "BATCHWIRE_PATHS", "BATCHWIRE_TOKEN_FILE":
                env[name] = env[name].replace("/", f"{tmp_path}/", 1)
            env["BATCHWIRE_CACHE_DIR"] = str(tmp_path / f"cache-{ordinal}")
            pod = serve(tmp_path, *FREE_PORTS, "--socket-port", 0, env=env, ready=False)
            addresses.append(stack.enter_context(pod).address)
        dataset = Dataset(addresses, "train", token="secret", transport="socket")
        assert [int(row["id"]) for row in dataset] == list(range(30))


def test_compose_has_every_shard_confined_like_the_single_server():
    single, file = read(DEPLOY / "compose.yaml")["services"]["batchwire"], read(COMPOSE)
    published, caches = [], []
    assert len(file["services"]) == 3
    for index, service in enumerate(file["services"].values()):
        for key in single.keys() - {"image", "environment", "ports", "volumes"}:
            assert service[key] == single[key]
        socket = service["environment"]["BATCHWIRE_SOCKET_PORT"]
        own = {"BATCHWIRE_SHARD": f"{index}/3", "BATCHWIRE_SOCKET_PORT": socket}
        assert service["environment"] == single["environment"] | own
        ports = dict(port.split(":")[:-3:-1] for port in service["ports"])
        assert ports.keys() == {"50051", socket, "8000"}
        assert ports[socket] == socket
        published += ports.values()
        data, cache = service["volumes"]
        assert data == single["volumes"][0]
        caches.append(cache.removesuffix(":/cache"))
    assert len(set(published)) == len(published)
    assert caches == list(file["volumes"])


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_compose_accepts_the_file(tmp_path):
    command = "docker-compose", "-f", COMPOSE, "config", "--format", "json"
    shown = json.loads(succeed(*command, env={"DATA": str(tmp_path), "BATCHWIRE_TOKEN": "secret"}))
    shards = [each["environment"]["BATCHWIRE_SHARD"] for each in shown["services"].values()]
    assert shards == ["0/3", "1/3", "2/3"]
