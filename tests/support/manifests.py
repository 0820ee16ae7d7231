"""Reading and validating the files in `deploy/`."""

import re

import kubernetes_validate
import yaml
from pydantic import ByteSize, TypeAdapter

from support.processes import ROOT

DEPLOY = ROOT / "deploy"
BASE = DEPLOY / "kubernetes"
VERSIONS = ["1.30", "1.37"]


def read(path):
    return yaml.safe_load(path.read_text())


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    (container,) = pod_of(workload)["containers"]
    return container


def labels_of(workload):
    return workload["spec"]["template"]["metadata"]["labels"]


def named(items):
    return {item["name"]: item for item in items}


def variables_of(workload):
    return {item["name"]: item.get("value") for item in container_of(workload)["env"]}


def size(text):
    return TypeAdapter(ByteSize).validate_python(re.sub("i$", "iB", text))


def validate(manifest, version=VERSIONS[-1]):
    assert kubernetes_validate.validate(manifest, version, strict=True) == version
