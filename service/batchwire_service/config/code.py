"""The types of the settings for users' own code: `module:function` names, and `row_schema`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

DTypeName = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "string",
    "bytes",
]


def _function_name(name: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError("write module:function, with the module's name as `import` takes it")
    return name


def _dimension(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("a dimension is a positive size, or -1 if it varies")
    return size


FunctionName = Annotated[str, AfterValidator(_function_name)]


class Declared(BaseModel):
    """What `row_schema` says of the values at one key of users' rows.

    A `dtype` or `shape` that is not given is learned from a sample of the rows.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    dtype: DTypeName | None = None
    shape: list[Annotated[int, AfterValidator(_dimension)]] | None = None
    optional: bool = False
