"""The settings of one dataset: a `[datasets.NAME]` table. docs/data/files.md explains each."""

import codecs
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from batchwire_service.config.audio import AudioSettings
from batchwire_service.config.code import Declared, FunctionName
from batchwire_service.config.packing import PackSettings
from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.storage import urls
from batchwire_service.storage.base import Location

Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Side = Annotated[int, Field(gt=0, le=16_384)]
Share = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]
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
    "audio",
    "videos",
    "webdataset",
    "delta",
    "iceberg",
    "lance",
]


# Settings that have no effect alone, each with those of which it needs one.
_NEEDS = {
    "source_args": ["source"],
    "source_version": ["source"],
    "source_cache": ["source"],
    "map_version": ["map"],
    "row_schema": ["source", "map"],
}
# The settings of stored rows, whatever they were read from. A source has them with `source_cache`.
_FOR_STORED_ROWS = {
    *("rename", "columns", "types", "shape", "encode", "on_error", "max_row_size"),
    *("image", "audio", "video", "tokenize", "pack", "map", "map_version"),
}


def arrow_type(name: str) -> pa.DataType:
    """The Arrow type that a name in the `types` setting stands for."""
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
    """Checks the name of a text encoding, and gives Python's own spelling of that name."""
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("use a text encoding such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


class _StrictSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class GeometrySettings(_StrictSettings):
    """How an image, or each frame of a clip, is resized, cropped and flipped.

    `resize` and the crops each take one number, or a height and a width.
    """

    resize: Side | tuple[Side, Side] | None = None
    center_crop: Side | tuple[Side, Side] | None = None
    random_resized_crop: Side | tuple[Side, Side] | None = None
    scale: tuple[Share, Share] = (0.08, 1.0)
    ratio: tuple[Ratio, Ratio] = (3 / 4, 4 / 3)
    flip: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio go from the least to the most")
        crops = [c for c in (self.center_crop, self.random_resized_crop) if c is not None]
        if len({(c, c) if isinstance(c, int) else c for c in crops}) > 1:
            raise ValueError("center_crop and random_resized_crop must give one size")
        return self


class ImageSettings(GeometrySettings):
    """How a column of image files is decoded, resized and cropped."""

    column: str = "image"
    mode: Literal["RGB", "RGBA", "L"] = "RGB"
    cache: Literal["encoded", "decoded"] = "encoded"
    max_pixels: Count = 100_000_000
    masks: tuple[str, ...] = ()

    @field_validator("masks", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _distinct_columns(self) -> Self:
        if len({self.column, *self.masks}) <= len(self.masks):
            raise ValueError("masks must name each column once, and not that of the images")
        return self


class VideoSettings(GeometrySettings):
    """How clips are cut from a column of video files. docs/data/media.md explains each key."""

    column: str = "video"
    frames: Annotated[int, Field(gt=0, le=65_536)] = 16
    stride: Annotated[int, Field(gt=0, le=1_000_000)] = 1
    cache: Literal["encoded", "reencoded"] = "encoded"


class DatasetSettings(_StrictSettings):
    """The settings of one dataset: where its rows come from, and what is done to them."""

    path: Annotated[str, AfterValidator(urls.checked_path), Field(min_length=1)] = ""
    endpoint: Annotated[str, AfterValidator(urls.checked_endpoint)] | None = None
    virtual_hosted: bool = False
    format: Format | None = None
    version: (
        Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(min_length=1)] | None
    ) = None
    on_error: Literal["error", "skip"] = "error"
    mode: Literal["prepare", "stream"] = "prepare"
    window: Size = ByteSize(2**30)

    rename: dict[str, str] = {}
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    types: dict[str, Annotated[str, AfterValidator(_known_type)]] = {}
    shape: dict[str, list[Count]] = {}
    encode: dict[str, Vocabulary | None] = {}

    # Text files.
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoting: bool | None = None
    escape: bool | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | list[str] | None = None
    skip_lines: Annotated[int, Field(ge=0)] | None = None
    day_first: bool | None = None

    # Raw token files.
    dtype: (
        Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None
    ) = None
    row_length: Count | None = None

    # Tar shards.
    decompress: bool = False

    image: ImageSettings | None = None
    audio: AudioSettings | None = None
    video: VideoSettings | None = None
    tokenize: TokenizeSettings | None = None
    pack: PackSettings | None = None

    # Users' own code.
    source: FunctionName | None = None
    source_args: dict[str, Any] | list[Any] = {}
    source_version: str | int | None = None
    source_cache: bool = False
    map: FunctionName | None = None
    map_version: str | int | None = None
    row_schema: dict[str, Declared] = {}
    transform: FunctionName | None = None
    transform_version: str | int | None = None
    transform_workers: Annotated[int, Field(gt=0, le=256)] | None = None
    transform_processes: bool = False

    max_row_size: Size = ByteSize(256 * 2**20)
    max_decompressed_size: Size | None = None

    @property
    def location(self) -> Location:
        return Location(self.path, self.endpoint, self.virtual_hosted, self.version)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        """Requires either `path` or `source`, and refuses settings that would have no effect."""
        given = [key for key in self.model_fields_set if getattr(self, key) is not None]
        if not self.path and not self.source:
            raise ValueError("the setting `path` is required, or in its place `source`")
        for key in sorted(given):
            if self.source and not key.startswith(("source", "transform", "row_schema")):
                if key not in _FOR_STORED_ROWS:
                    raise ValueError(
                        f"`{key}` is for stored data in files, and a `source` makes its rows by "
                        "itself. Leave one of them out"
                    )
                if not self.source_cache:
                    raise ValueError(
                        f"`{key}` is for stored data. Set `source_cache = true` to read the "
                        f"`source` once and store its rows, or leave `{key}` out"
                    )
            owners = _NEEDS.get(key, ())
            if owners and not any(getattr(self, owner) for owner in owners):
                raise ValueError(f"`{key}` has no effect without `{'` or `'.join(owners)}`")
        return self

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        """Applies `rename` to the columns that settings name, and refuses settings that clash."""
        for key in ("image", "audio", "video", "tokenize", "pack"):
            step = getattr(self, key)
            if step and step.column in self.rename and step.column not in self.rename.values():
                vars(self)[key] = step.model_copy(update={"column": self.rename[step.column]})
        if self.image and self.image.masks:
            served = self.rename.values()
            masks = tuple(n if n in served else self.rename.get(n, n) for n in self.image.masks)
            vars(self)["image"] = self.image.model_copy(update={"masks": masks})
        if "window" in self.model_fields_set and self.mode != "stream":
            raise ValueError('`window` has no effect without mode = "stream"')
        for key in ("endpoint", "virtual_hosted"):
            if getattr(self, key) and urls.scheme(self.path) != "s3":
                raise ValueError(f"`{key}` has no effect unless the path begins with s3://")
        if self.image and self.image.cache == "decoded" and self.mode == "stream":
            raise ValueError(
                'mode = "stream" keeps no rows between epochs, so leave out `mode` or `image.cache`'
            )
        for key in ("image", "audio", "video"):
            if self.pack and getattr(self, key):
                raise ValueError(f"packed rows have only tokens, so set either `pack` or `{key}`")
        return self

    @field_validator("image", "audio", "video", "tokenize", "pack", mode="before")
    @classmethod
    def _short_forms(cls, value: Any, info: ValidationInfo) -> Any:
        """Expands `image = true`, `tokenize = "NAME"`, `pack = 2048` and the like to tables."""
        if info.field_name in ("image", "audio", "video"):
            return ({} if value else None) if isinstance(value, bool) else value
        main = "tokenizer" if info.field_name == "tokenize" else "length"
        return {main: value} if isinstance(value, str | int) else value

    @field_validator("encode", mode="before")
    @classmethod
    def _names_mean_sorted_vocabularies(cls, value: Any) -> Any:
        """Expands `encode` to a vocabulary for each column. None stands for its sorted values."""
        if isinstance(value, str | list | tuple):
            return dict.fromkeys([value] if isinstance(value, str) else map(str, value))
        if isinstance(value, dict):
            return {name: None if given is True else given for name, given in value.items()}
        return value
