"""What the words and numbers in a file's name say of it."""

import re

from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_STANDARD = re.compile(
    r"((?i:readme|licen[cs]e)|(README|LICEN[CS]E)([-_][\w-]+|[-.][\w.]+(?=\.txt))|COPYING"
    r"|COPYRIGHT|NOTICE|CHANGELOG|CHANGES|CITATION|AUTHORS|CONTRIBUTING"
    r"|(?i:(md5|sha\d+)(sums?)?|checksums?))(?i:\.(md|txt|rst|cff))?"
    r"|(requirements([-_](dev|test))?|CMakeLists)\.txt|Thumbs\.db|dataset_infos?\.json"
)
# Words for files that label the rows of other files.
_LABELS = {
    *("label", "labels", "target", "targets", "tgt", "tags", "gt", "truth", "gold"),
    *("annotation", "annotations", "answers", "captions"),
}


def words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case. `labelNames_2` has `label` and `names`."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_standard(file: SourceFile) -> bool:
    """Whether a file has a name that no data has, such as README or requirements.txt."""
    return bool(_STANDARD.fullmatch(file.relative.rpartition("/")[2]))


def is_of_labels(file: SourceFile) -> bool:
    """Whether a file is named as labels are, such as `y_train.txt` or `val_annotations.json`."""
    own = words(formats.stem(file))
    return not _LABELS.isdisjoint(own) or "y" in own[:1] + own[-1:] or own[-1:] == ["splits"]
