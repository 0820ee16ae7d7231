"""The server's own settings. docs/operating/server.md explains each."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
import psutil
from pydantic import AfterValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from batchwire_service.config.dataset import DatasetSettings, Size
from batchwire_service.config.shard import Shard
from batchwire_service.core import machine

Port = Annotated[int, Field(ge=0, le=65535)]


def _default_memory_limit() -> ByteSize:
    """The default of `--memory-limit`: half of a container's limit, or else by the cores.

    The container's other half is for Python itself, for preparing and for the cache's pages.
    """
    limit = machine.cgroup_limit()
    # 192 MiB holds one core's worker, and the frames that it makes ahead.
    return ByteSize(limit // 2 if limit else max(2 * 2**30, machine.cores() * 192 * 2**20))


class Settings(BaseSettings):
    """The server's ports, limits and access, from its flags, variables and file."""

    model_config = SettingsConfigDict(
        env_prefix="BATCHWIRE_", env_ignore_empty=True, extra="forbid", frozen=True
    )

    host: str = "127.0.0.1"
    port: Port = 50051
    http_port: Port = 8000
    socket_port: Port | None = None
    shard: Annotated[str, AfterValidator(lambda text: str(Shard.parse(text)))] | None = None
    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path("batchwire"))
    cache_limit: Size = ByteSize(100 * 2**30)
    memory_limit: Size = Field(default_factory=_default_memory_limit)
    max_streams: Annotated[int, Field(gt=0, le=16_384)] = 256
    max_batch_size: Annotated[int, Field(gt=0)] = 2**24
    token: SecretStr | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    no_auth: bool = False
    log_format: Literal["text", "json"] = "text"

    @property
    def part(self) -> Shard | None:
        """The parsed `--shard`, or None if this server is no shard."""
        return Shard.parse(self.shard) if self.shard else None

    def memory_for(self, datasets: Iterable[DatasetSettings]) -> int:
        """The memory limit of a server that has these datasets.

        A limit that neither the user nor a container has set is raised if the datasets run users'
        code, since torch alone may take 500 MB in each worker.
        """
        is_chosen = "memory_limit" in self.model_fields_set or machine.cgroup_limit()
        if is_chosen or not any(each.source or each.map for each in datasets):
            return self.memory_limit
        return max(self.memory_limit, psutil.virtual_memory().total // 2)
