"""One `[datasets.NAME]` table. docs/formats.md explains each key."""

import codecs
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, field_validator

Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Vocabulary = list[str] | list[int] | list[bool]
Format = Literal[
    "parquet",
    "arrow",
    "csv",
    "tsv",
    "json",
    "jsonl",
    "text",
    "npy",
    "npz",
    "tokens",
    "safetensors",
    "images",
    "webdataset",
]


def arrow_type(name: str) -> pa.DataType:
    aliases = {"str": "string", "text": "string", "int": "int64", "float": "float64"}
    aliases |= {"bytes": "binary", "date": "date32", "timestamp": "timestamp[us]"}
    try:
        return pa.type_for_alias(aliases.get(name.lower(), name))
    except ValueError:
        raise ValueError(
            "use a type such as string, int32, float32, bool, date or timestamp"
        ) from None


def _known_type(name: str) -> str:
    arrow_type(name)
    return name


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("use a text encoding such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


class DatasetSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    path: Annotated[str, Field(min_length=1)]
    format: Format | None = None
    on_error: Literal["error", "skip"] = "error"

    rename: dict[str, str] = {}
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    types: dict[str, Annotated[str, AfterValidator(_known_type)]] = {}
    shape: dict[str, Annotated[list[Count], Field(min_length=1)]] = {}
    encode: dict[str, Vocabulary | None] = {}

    # Text files. None means that it is detected.
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | list[str] | None = None
    skip_lines: Annotated[int, Field(ge=0)] | None = None
    day_first: bool | None = None

    # Raw token files.
    dtype: (
        Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None
    ) = None
    row_length: Count | None = None

    max_row_size: Size = ByteSize(256 * 2**20)
    max_decompressed_size: Size | None = None

    @field_validator("encode", mode="before")
    @classmethod
    def _names_mean_sorted_vocabularies(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            return dict.fromkeys([value] if isinstance(value, str) else map(str, value))
        if isinstance(value, dict):
            return {name: None if given is True else given for name, given in value.items()}
        return value
