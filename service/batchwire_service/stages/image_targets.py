"""Finding the columns that hold an image's masks, boxes or keypoints.

No format marks them, so they are known by their names and types. Where those leave it open, a few
rows decide. A class, a caption, tokens or an embedding is none of them.
"""

import contextlib
import functools
import operator
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.ingest.layouts import names
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images.formats import open_image
from batchwire_service.stages.base import Upstream

_SAMPLE_ROWS = 8
# A mask that is stored in colour has a colour for each class. A photograph has far more.
_MASK_COLOURS = 32
# A point has two numbers, and a box up to six with its class and score.
_COORDINATES_IN_A_ROW = range(2, 7)

# Words that mean places in an image, and words that often do.
_PLACES = re.compile(
    r"\b(masks?|seg(map|mentation)?s?|trimaps?|mattes?|rles?|encoded pixels|polygons?|contours?"
    r"|(b|bnd|bounding)?box(es|s)?|rois?|key ?points?|kpt?s|landmarks?|heat ?maps?)\b"
)
_MAYBE_PLACES = re.compile(
    r"\b(labels?|targets?|ann(otation)?s?|gt|truth|semantic|panoptic|instances?|depths?|alpha"
    r"|conditioning|objects?|detections?|faces?|regions?|rects?|points?|joints?|poses?|coord\w*)\b"
)
# Masks of other things than pixels.
_SEQUENCES = re.compile(
    r"\b(att(entio)?n|tokens?|text|captions?|input|loss|labels|pad(ding)?|completion|assistant"
    r"|prompt|response|audio|video|actions?) masks?\b"
)
# A single number that is a coordinate, as `bbox_x` and `left_eye_y` are.
_COORDINATE = re.compile(r"\b([xy] ?(min|max|cent(er|re))?|c[xy]|left|top|right|bottom)$")
_FACE = re.compile(r"(eye|nose|mouth)\b")
# Fields that together are a box, by their names without underscores.
_BOXES = (
    {"xmin", "ymin", "xmax", "ymax"},
    {"x0", "y0", "x1", "y1"},
    {"x1", "y1", "x2", "y2"},
    {"left", "top", "right", "bottom"},
    *(
        {*corner, *size}
        for corner in (("x", "y"), ("cx", "cy"), ("xcenter", "ycenter"), ("left", "top"))
        for size in (("w", "h"), ("width", "height"))
    ),
)
_FOUR_NUMBERS = re.compile(r"(\d[\d.]*[\s,;\[\]()]+){3}\d")


class _NestedValues(NamedTuple):
    """The values at one path of a column, `depth` levels of lists down."""

    path: tuple[str, ...]
    depth: int
    type: pa.DataType


def find(settings: ImageSettings, upstream: Upstream) -> list[str]:
    """The columns, other than `masks`, whose values refer to places in the stored image."""
    own = settings.column, *settings.masks
    fields = [field for field in upstream.schema if field.name not in own]
    leaves = [leaf for field in fields for leaf in _leaves(field.type, (field.name,), 0)]

    @functools.cache
    def sample() -> tuple[pa.RecordBatch, list[int | None]]:
        batch, _ = upstream.sample(_SAMPLE_ROWS)
        return batch, [_area(image, settings) for image in batch[settings.column].to_pylist()]

    def is_shown_by_rows(leaf: _NestedValues) -> bool:
        if not (upstream.table.rows and _is_open(leaf)):
            return False
        batch, areas = sample()
        rows = zip(batch[leaf.path[0]].to_pylist(), areas, strict=True)
        return any(
            _holds_places(value, _words(leaf), area)
            for row, area in rows
            for value in _values(row, leaf.path[1:])
        )

    def numbers(leaf: _NestedValues) -> list[Array]:
        rows = sample()[0][leaf.path[0]].to_pylist() if upstream.table.rows else []
        return [np.array([*_numbers(row, leaf.path[1:])]) for row in rows]

    def is_relative(leaf: _NestedValues) -> bool:
        """Whether a leaf holds shares of the image's sides, which stretching keeps right."""
        if not (_only_stretches(settings) and pa.types.is_floating(leaf.type)):
            return False
        values = np.concatenate([[], *numbers(leaf)])
        return bool((values % 1).any() and not (abs(values) > 1).any())

    def is_mask_of_list(leaf: _NestedValues) -> bool:
        """Whether a leaf has a flag for each item of another list, as of tokens or classes."""
        if not (_is_flat(leaf) and _words(leaf).endswith("mask")):
            return False
        flags, others = numbers(leaf), (x for x in leaves if _is_flat(x) and x not in found)
        lengths = [*map(len, flags)]
        return (
            any(lengths)
            and all(np.isin(row, (0, 1)).all() for row in flags)
            and not any(map(operator.eq, lengths, sample()[1]))
            and any([*map(len, numbers(other))] == lengths for other in others)
        )

    boxes = _box_fields(leaves)
    found = [x for x in leaves if x in boxes or _is_named_as_places(x) or is_shown_by_rows(x)]
    moved = (leaf for leaf in found if not (is_relative(leaf) or is_mask_of_list(leaf)))
    return list(dict.fromkeys(leaf.path[0] for leaf in moved))


def named(schema: pa.Schema, column: str) -> list[str]:
    """The columns beside `column` whose names and types alone say that they hold places."""
    fields = (field for field in schema if field.name != column)
    leaves = [leaf for field in fields for leaf in _leaves(field.type, (field.name,), 0)]
    boxes = _box_fields(leaves)
    found = (leaf for leaf in leaves if leaf in boxes or _is_named_as_places(leaf))
    # A flat mask beside a clip has a flag for each frame or token.
    places = (leaf for leaf in found if not (_is_flat(leaf) and _words(leaf).endswith("mask")))
    return list(dict.fromkeys(leaf.path[0] for leaf in places))


def _only_stretches(settings: ImageSettings) -> bool:
    """Whether the whole image is kept. A `resize` of one number crops the longer side."""
    moves = settings.flip or settings.center_crop or settings.random_resized_crop
    return not (moves or isinstance(settings.resize, int))


def _is_flat(leaf: _NestedValues) -> bool:
    return leaf.depth == 1 and pa.types.is_primitive(leaf.type)


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[float]:
    """The numbers at a path of one row, however deep in lists."""
    if isinstance(value, dict):
        yield from _numbers(value.get(path[0]), path[1:])
    elif isinstance(value, list):
        for item in value:
            yield from _numbers(item, path)
    elif isinstance(value, int | float):
        yield value


def _leaves(kind: pa.DataType, path: tuple[str, ...], depth: int) -> Iterator[_NestedValues]:
    plain = nesting.plain_type(kind)
    if isinstance(kind, pa.FixedShapeTensorType):
        yield _NestedValues(path, depth + len(kind.shape), kind.value_type)
    elif pa.types.is_map(plain):
        yield from _leaves(plain.item_type, path, depth)
    elif nesting.is_list(plain):
        yield from _leaves(plain.value_type, path, depth + 1)
    elif pa.types.is_struct(plain):
        for member in plain:
            yield from _leaves(member.type, (*path, member.name), depth)
    else:
        yield _NestedValues(path, depth, plain)


def _words(leaf: _NestedValues) -> str:
    return _SEQUENCES.sub("", " ".join(names.words(" ".join(leaf.path))))


def _box_fields(leaves: list[_NestedValues]) -> set[_NestedValues]:
    """The sibling fields that make up boxes, such as `xmin`, `ymin`, `xmax` and `ymax`."""
    siblings: dict[tuple[str, ...], dict[str, _NestedValues]] = {}
    for leaf in leaves:
        siblings.setdefault(leaf.path[:-1], {})[leaf.path[-1].lower().replace("_", "")] = leaf
    boxes = ((fields, box) for fields in siblings.values() for box in _BOXES)
    # A width and height alone may be the image's own.
    sizes = {"width", "height"}
    return {fields[name] for fields, box in boxes if box <= fields.keys() for name in box - sizes}


def _is_named_as_places(leaf: _NestedValues) -> bool:
    """Whether a leaf's name and type show places. `has_mask` and `num_boxes` do not."""
    words = _words(leaf)
    if nesting.is_text(leaf.type) or pa.types.is_null(leaf.type):
        return False
    if _PLACES.search(words) and (leaf.depth or nesting.is_bytes(leaf.type)):
        return True
    is_of_image = _PLACES.search(words) or _FACE.search(words)
    is_of_several = leaf.depth and _MAYBE_PLACES.search(words)
    is_number = pa.types.is_integer(leaf.type) or pa.types.is_floating(leaf.type)
    return bool(is_number and _COORDINATE.search(words) and (is_of_image or is_of_several))


def _is_open(leaf: _NestedValues) -> bool:
    """Whether only rows can show if a leaf holds places. In stream mode that takes a window."""
    if nesting.is_text(leaf.type):
        return bool(_PLACES.search(_words(leaf)))
    return nesting.is_bytes(leaf.type) or leaf.depth >= 2


def _values(value: Any, path: tuple[str, ...]) -> Iterator[Any]:
    """The files, texts or arrays at a path of one row."""
    if isinstance(value, dict) and path:
        yield from _values(value.get(path[0]), path[1:])
    elif isinstance(value, list) and (path or any(isinstance(x, bytes | str) for x in value)):
        for item in value:
            yield from _values(item, path)
    elif value:
        yield value


def _holds_places(value: Any, words: str, area: int | None) -> bool:
    """Whether one value looks like a mask or coordinates, beside an image of `area` pixels."""
    if isinstance(value, str):
        return bool(_FOUR_NUMBERS.search(value))
    is_likely = bool(_MAYBE_PLACES.search(words))
    if isinstance(value, bytes):
        return _is_mask(value, area, is_likely)
    try:
        shape = np.shape(value)
    except ValueError:  # Its lists differ in length.
        return False
    planes = {*shape[:1], *(a * b for a, b in pairwise(shape))}
    return area in planes or (is_likely and len(shape) > 1 and shape[-1] in _COORDINATES_IN_A_ROW)


def _is_mask(file: bytes, area: int | None, is_likely: bool) -> bool:
    """Whether a file is an image that is named as a target, or has a mask's size and colours."""
    # Pillow raises the last three for damaged pixels.
    with contextlib.suppress(BadMediaError, OSError, SyntaxError, ValueError):
        image = open_image(memoryview(file))
        if is_likely or image.width * image.height != area:
            return is_likely
        return len(image.getbands()) == 1 or image.getcolors(_MASK_COLOURS) is not None
    return False


def _area(image: Any, settings: ImageSettings) -> int | None:
    """Counts a stored image's pixels, if it can be read. A decoded one begins with its sides."""
    if not isinstance(image, bytes):
        return None
    if settings.cache == "decoded":
        return int(np.prod(struct.unpack_from("<II", image)))
    with contextlib.suppress(BadMediaError):
        return int(np.prod(open_image(memoryview(image)).size))
    return None
