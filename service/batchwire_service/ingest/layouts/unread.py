"""Layouts that batchwire knows by their marks and does not read."""

from collections.abc import Callable
from dataclasses import dataclass
from posixpath import split

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import Listing
from batchwire_service.ingest.layouts.splits import named_by, without_words

_INPUTS = {"image", "images", "img", "imgs", "jpegimages", "leftimg8bit", "rgb", "input", "inputs"}
_TARGETS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "target", "targets"),
    *("gt", "gtfine", "groundtruth", "ground_truth", "trimaps", "depth", "seg", "segmentation"),
    *("segmentations", "segmentationclass"),
}


@dataclass(frozen=True)
class Unread:
    """A layout that refuses any listing with its marks, unless a setting says what to read.

    Attributes:
        is_table: Its files hold old rows too, so `format` is no reason to read them. A glob is.
    """

    name: str
    is_marked: Callable[[Listing], bool]
    remedy: str
    is_table: bool = False

    def __call__(self, listing: Listing) -> None:
        if self.is_table:
            applies, override = listing.kind == "folder", "name them with a glob"
        else:
            applies = listing.kind != "file" and not listing.settings.format
            override = "name their format with the dataset setting `format`"
        if applies and self.is_marked(listing):
            raise DataError(
                f"{listing.settings.path} holds {self.name}, which batchwire does not read. "
                f"{self.remedy} To serve some of its files as they are, {override}."
            )


def marked(*alternatives: str) -> Callable[[Listing], bool]:
    """Each alternative has marks, apart by spaces, all of which must be in `Listing.marks`."""
    return lambda listing: any(set(marks.split()) <= listing.marks for marks in alternatives)


def has_targets_beside_images(listing: Listing) -> bool:
    """As segmentation and detection datasets have. A folder of JSON there is COCO's."""
    found = listing.by_format
    if "images" not in found or {"parquet", "arrow"} & found.keys():
        return False
    folders = {split(path.lower().rstrip("/")) for path in listing.others if path.endswith("/")}
    # `train_masks` may lie beside `train_images`, or beside `train`.
    kinds = {name: without_words(name) if named_by(name) else name for _, name in folders}
    inputs = {(parent, named_by(name)) for parent, name in folders if kinds[name] in ("", *_INPUTS)}
    targets = [
        f"{parent}/{name}/".lstrip("/")
        for parent, name in folders
        if kinds[name] in _TARGETS and (parent, named_by(name)) in inputs
    ]
    return bool(targets) and any(
        file.relative.lower().startswith(tuple(targets)) and not file.relative.endswith(".json")
        for file in listing.files
    )
