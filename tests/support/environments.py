"""Virtual environments of the tests' own, made with uv."""

import json
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.processes import ROOT, succeed

CLIENT = ROOT / "client"
PINS = "--constraint", ROOT / "requirements-dev.txt"
_UV = sys.executable, "-m", "uv", "--quiet"


def floors(project, *extras):
    """The lowest version that a project allows of each dependency, as it is written there."""
    table = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in table["optional-dependencies"][extra]]
    found = {}
    for wanted in map(Requirement, table["dependencies"] + optional):
        if not wanted.marker or wanted.marker.evaluate():
            [floor] = (each.version for each in wanted.specifier if each.operator == ">=")
            found[canonicalize_name(wanted.name)] = floor
    return found


@dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def empty(cls, folder):
        succeed(*_UV, "venv", "--python", sys.executable, folder)
        return cls(folder)

    @classmethod
    def at_floors(cls, folder, project, *extras):
        """With the project, and the oldest version that it allows of each of its dependencies."""
        made = cls.empty(folder)
        wanted = "--requirements", project / "pyproject.toml", *(f"--extra={x}" for x in extras)
        made.uv("install", "--resolution", "lowest-direct", "--only-binary", ":all:", *wanted)
        made.uv("install", "--no-deps", project)
        return made

    @property
    def python(self):
        return self.folder / "bin/python"

    @property
    def site(self):
        return next(self.folder.glob("lib/python*/site-packages"))

    @property
    def batchwire(self):
        return [self.folder / "bin/batchwire"]

    def uv(self, command, *arguments):
        return succeed(*_UV, "pip", command, "--python", self.python, *arguments, timeout=500)

    def pip(self, *arguments):
        return succeed(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def versions(self):
        listed = json.loads(self.uv("list", "--format", "json"))
        return {canonicalize_name(each["name"]): each["version"] for each in listed}
