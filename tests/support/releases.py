"""Runs a release's code, taken from git history, and records what it makes.

Each folder of `integration/releases` is named for a released commit. To add one, give it data, a
`batchwire.toml` and a `trainer.py`, and run this module with the commit. It never changes after.
If it has a folder `shards`, two shards serve that, and the trainer gets their addresses too.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.processes import ROOT, run, succeed
from support.servers import serve
from support.shards import addresses, serve_shards

RELEASES = ROOT / "tests/integration/releases"
_SOURCES = ("proto", "service", "client")


class NoHistoryError(Exception):
    """The checkout does not hold a release's commit, as a shallow clone may not."""


@dataclass(frozen=True)
class Code:
    """One version of batchwire, in the folder `root`. It runs with the installed dependencies."""

    root: Path

    @classmethod
    def of_commit(cls, commit, folder):
        archive = folder / "source.tar"
        if (done := run("git", "archive", "-o", archive, commit, *_SOURCES, cwd=ROOT)).returncode:
            raise NoHistoryError(f"Commit {commit} is not in this checkout: {done.stderr}")
        succeed("tar", "-xf", archive, "-C", folder)
        code = cls(folder)
        script = "import batchwire as c, batchwire_service as s; print(c.__file__, s.__file__)"
        assert code.python("-c", script).count(str(folder)) == 2
        return code

    @property
    def env(self):
        """Today's code is installed. Without a path of their own, its servers can be forked."""
        if self.root == ROOT:
            return {}
        return {"PYTHONPATH": os.pathsep.join(str(self.root / part) for part in _SOURCES)}

    def python(self, *arguments):
        return succeed(sys.executable, *arguments, env=self.env)

    @contextlib.contextmanager
    def serve(self, release, folder, **options):
        """Serves a copy of a release's files in `folder`, or the copy that is there.

        Gives the whole server, followed by any shards.
        """
        if not (folder / "batchwire.toml").exists():
            shutil.copytree(RELEASES / release, folder, dirs_exist_ok=True)
        options["env"] = self.env | {"BATCHWIRE_CACHE_DIR": ""}
        count = 2 if (folder / "shards").exists() else 0
        with (
            serve(folder, **options) as server,
            serve_shards(folder / "shards", count, **options) as shards,
        ):
            yield [server, *shards]

    def train(self, release, servers, *record):
        """What the release's trainer prints. Given a record, it resumes from the states in that."""
        return self.python(RELEASES / release / "trainer.py", ",".join(addresses(servers)), *record)

    def surface(self, server):
        return self.python(Path(__file__).with_name("surface.py"), server.url)


def comparable(output):
    """A trainer's record, without the fingerprints of its states, which are migrated on loading."""
    output = re.sub(r' history:(\\.|[^"])*', "", output)
    return json.loads(re.sub(r'("fingerprint": ")[^"#]*', r"\1", output))


def record(commit):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as served:
        code, folder = Code.of_commit(commit, Path(source)), RELEASES / commit
        with code.serve(commit, Path(served)) as servers:
            (folder / "record.json").write_text(code.train(commit, servers))
            (folder / "surface.txt").write_text(code.surface(servers[0]))


if __name__ == "__main__":
    record(sys.argv[1])
