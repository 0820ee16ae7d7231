"""Adds the protocol, which lies outside this folder, to the client's wheel and sdist.

It also keeps pyarrow to versions that work with the NumPy that is installed.
"""

import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An sdist holds the protocol already, and an editable install reads it where it lies.
        if version != "editable" and not Path(self.root, "PKG-INFO").exists():
            protocol = Path(self.root).parent / "proto/batchwire_proto"
            build_data["force_include"][str(protocol)] = protocol.name
        # pyarrow 26 does not import beside NumPy 1, and does not declare that. pip builds with the
        # Python that it installs for, so its packages can be seen from here.
        installed = metadata.distributions(name="numpy", path=[sysconfig.get_path("platlib")])
        if self.target_name == "wheel" and any(x.version.startswith("1.") for x in installed):
            build_data["dependencies"].append("pyarrow<26")
