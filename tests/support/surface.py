"""Prints all that programs may rely on, one fact a line: `surface.py URL`.

It uses public names alone, so that it runs with the code of any release.
"""

import inspect
import re
import subprocess
import sys
from collections import ChainMap

import httpx

import batchwire
import batchwire.huggingface
import batchwire_service
from batchwire_proto import batchwire_pb2


def python():
    for module in (batchwire, batchwire.huggingface, batchwire_service):
        for name in module.__all__:
            owner = getattr(module, name)
            yield from _signature(f"{module.__name__}.{name}", owner)
            ours = [
                c for c in getattr(owner, "__mro__", ()) if c.__module__.startswith("batchwire")
            ]
            for member, value in ChainMap(*map(vars, ours)).items():
                if not member.startswith("_"):
                    yield from _signature(f"{module.__name__}.{name}.{member}", value)


def _signature(name, value):
    yield name
    function = value.__init__ if inspect.isclass(value) else value
    if inspect.isfunction(function) and function.__module__.startswith("batchwire"):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            default = "" if each.default is each.empty else f"={each.default!r}"
            where = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            # An argument that was required may gain a default.
            yield from {f"{name} takes {each.name}{given}{where}" for given in (default, "")}


def commands():
    for command in ("serve", "inspect", "bench", "demo"):
        words = [sys.executable, "-m", "batchwire_service", command, "--help"]
        for flag in re.findall(r"^  (--[\w-]+)", subprocess.check_output(words, text=True), re.M):
            yield f"batchwire {command} {flag}"


def routes(url):
    api = httpx.get(f"{url}/openapi.json", trust_env=False).json()
    for path, methods in api["paths"].items():
        for parameter in methods["get"].get("parameters", []):
            yield f"GET {path} takes {parameter['name']}"
        for status, answer in methods["get"]["responses"].items():
            yield f"GET {path} answers {status}"
            schema = answer.get("content", {}).get("application/json", {}).get("schema", {})
            yield from _fields(f"GET {path} gives ", schema if status == "200" else {}, api)
    for name in re.findall(
        r"^# TYPE (.+)", httpx.get(f"{url}/metrics", trust_env=False).text, re.M
    ):
        # These come and go with trainers, and with the machine's cgroup.
        if not name.startswith(("batchwire_trainer_", "batchwire_cgroup_")):
            yield f"metric {name}"


def _fields(path, schema, api):
    if "$ref" in schema:
        schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
        yield from _fields(path, inner, api)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(f"{path}.{name}", inner, api)


def protocol():
    for service in batchwire_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            yield f"rpc {method.full_name}({method.input_type.name}) {method.output_type.name}"
    for message in batchwire_pb2.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            yield f"field {field.full_name} = {field.number}, type {field.type}"


if __name__ == "__main__":
    print(*sorted({*python(), *commands(), *routes(sys.argv[1]), *protocol()}), sep="\n")
