"""Writes the Python code for `batchwire.proto`. With `--check`, only says whether it is stale.

protoc makes its code refuse any runtime older than itself, and that of an old protoc warns on some
newer runtimes. A trainer's image has its own protobuf, so that guard is left out. What remains is
the same code that protoc 29 writes, and the tests load it at the floor and on the newest runtime.
"""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).parent
_GUARD = re.compile(
    r"^# Protobuf Python Version: .*\n"
    r"|^from google\.protobuf import runtime_version .*\n"
    r"|^_runtime_version\.ValidateProtobufRuntimeVersion\([^)]*\)\n",
    re.MULTILINE,
)


def generated() -> dict[Path, str]:
    """The text of each file, by the path at which it belongs."""
    source = FOLDER / "batchwire_proto/batchwire.proto"
    with tempfile.TemporaryDirectory() as out:
        flags = f"--proto_path={FOLDER}", f"--python_out={out}", f"--pyi_out={out}"
        if protoc.main(["protoc", *flags, str(source)]):
            sys.exit(1)
        return {
            FOLDER / file.relative_to(out): _GUARD.sub("", file.read_text())
            for file in Path(out).glob("*/*")
        }


def main(check: bool) -> None:
    for path, text in generated().items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.name} is stale: run make proto")


if __name__ == "__main__":
    main(check=sys.argv[1:] == ["--check"])
