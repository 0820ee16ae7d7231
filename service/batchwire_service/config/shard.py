"""The `--shard` option."""

import re
from typing import NamedTuple, Self

MAX_SHARDS = 4096


class Shard(NamedTuple):
    """Which part of the data a server has: part `number` of `total`, counted from 0."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,9})/([0-9]{1,9})\s*", text)
        if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise ValueError(
                f"it must be I/N, such as 0/4, with I from 0 to N - 1 and N at most {MAX_SHARDS}"
            )
        return cls(int(match[1]), int(match[2]))
