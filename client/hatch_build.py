"""Adds the protocol, which lies outside this folder, to the client's wheel and sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An sdist holds the protocol already, and an editable install reads it where it lies.
        if version != "editable" and not Path(self.root, "PKG-INFO").exists():
            protocol = Path(self.root).parent / "proto/batchwire_proto"
            build_data["force_include"][str(protocol)] = protocol.name
