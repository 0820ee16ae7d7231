"""Notes: the files that hold no rows, such as markers, licences, settings, code and checksums.

This is a list of what may be left out. A file that is on no list here is taken for data.
"""

import json
import re
from collections.abc import Sequence

from batchwire_service.ingest.layouts import names, splits
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

DOCUMENTS = re.compile(r"\.(md|rst|tex|html?|pdf|docx?|odt|rtf|pptx?|svg|eps|drawio)")
_NOTE_SUFFIXES = re.compile(
    r"\.(py[cxi]?|ipynb|sh|bash|bat|ps1|r|rmd|m|jl|pl|rb|lua|sql|[jt]s|css|[ch](pp)?|cc|cu|rs|go"
    r"|java|scala|mk|slurm|sbatch|jinja2?|j2|proto|avsc|xsd|dtd"
    r"|ya?ml|toml|cfg|conf|ini|env|properties|lock|dvc|names|cff|bib|url|torrent"
    r"|log|tmp|done|success|ok|crc|md5(sum)?|sha\d*(sum)?|sfv|sig|asc|joblib|ckpt|onnx|gguf)"
)
_ABOUT = re.compile(
    "readme|licen[cs]es?|copyright|terms|citation|attribution|credits|authors|acknowledge?ments"
    "|notes?|about|description|documentation|datasheet|codebook|dictionary|card|sources?|summary"
    "|changelog|changes|todo|version|log|done|success|complete|checksums?|md|sha|sums?|hashes"
)
_SETTINGS = re.compile(
    "config|configuration|settings|options|h?params|(hyper)?parameters|args|requirements|schema"
    "|(data)?package|croissant|makefile|dockerfile|stats|statistics|metrics|mean|std|counts"
    "|classes|categories|classnames|names|map|mapping|labelmap|synsets?|wnids|vocab(ulary)?|merges"
)
_MODELS = re.compile("model|checkpoints?|ckpt|optimizer|tokenizer|spiece|scaler|vectorizer")
# These name settings or a note, but also a table with a line for each row.
_VAGUE = re.compile("meta|metadata|info|index|manifest|state|dataset|features")
_TABLES = ("csv", "tsv", "jsonl", "parquet", "arrow", "webdataset", "images", "audio")
_MAX_BYTES = 16 * 2**20
_MAX_UNNAMED_BYTES = 4096


def is_note(file: SourceFile) -> bool:
    """Whether a file's name or content shows that it holds no rows."""
    suffix = formats.suffix(file)
    if DOCUMENTS.fullmatch(suffix) or _NOTE_SUFFIXES.fullmatch(suffix):
        return True
    kind, last = formats.BY_SUFFIX.get(suffix), _last_word(file)
    if kind in _TABLES:
        # Kaggle's example of a submission has made-up values.
        return last == "submission"
    if kind not in ("text", "json") and any(map(_MODELS.fullmatch, names.words(file.relative))):
        return True
    if _is_named_as_note(file) or (kind == "text" and last == "info"):
        return file.size <= _MAX_BYTES or last == "tokenizer"
    if kind == "json":
        return _is_settings(file) or _is_one_plain_record(file)
    return not suffix and file.head(2) == b"#!"


def without_settings(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Some JSON files, less such as `config.json`. None goes if each of the rest is one record."""
    kept = [file for file in files if formats.suffix(file) != ".json" or not _is_settings(file)]
    if not kept or len(kept) == len(files):
        return list(files)
    record = _object_in(kept[0], _MAX_BYTES) if formats.suffix(kept[0]) == ".json" else None
    return kept if record is None or _has_rows(record) else list(files)


def _is_settings(file: SourceFile) -> bool:
    """Whether a JSON file is named as settings are, and holds one object."""
    if _is_named_as_note(file):
        return _object_in(file, _MAX_BYTES) is not None
    content = _object_in(file, _MAX_BYTES) if _VAGUE.fullmatch(_last_word(file)) else None
    return content is not None and not _has_rows(content)


def _is_named_as_note(file: SourceFile) -> bool:
    last, stem = _last_word(file), formats.stem(file).lower()
    is_class_map = "id2label" in stem or "label2id" in stem
    return is_class_map or any(kind.fullmatch(last) for kind in (_ABOUT, _SETTINGS, _MODELS))


def _last_word(file: SourceFile) -> str:
    """The word that says what a file is: `stats` of `train_stats.json`, but not of `stats_raw`."""
    return "".join(names.words(formats.stem(file))[-1:])


def _is_one_plain_record(file: SourceFile) -> bool:
    """Whether a JSON file is a few named values, and nothing in its name suggests data."""
    stem = formats.stem(file)
    if names.is_of_labels(file) or splits.named_by(stem) or re.search("[0-9]", stem):
        return False
    content = _object_in(file, _MAX_UNNAMED_BYTES)
    return content is not None and all(
        re.fullmatch(r"[^\W\d]{2,}", key) and not isinstance(value, list | dict)
        for key, value in content.items()
    )


def _has_rows(content: dict[str, object]) -> bool:
    """Whether an object is rows by their ids, or only wraps rows, as {"data": [{...}]} does."""

    def is_rows(value: object) -> bool:
        if isinstance(value, dict):
            return len(value) > 1 and all(re.search("[0-9]", key) for key in value)
        return isinstance(value, list) and any(isinstance(item, dict) for item in value)

    # A description has a title and the like beside its lists of licences, columns or files.
    is_description = sum(isinstance(value, str) for value in content.values()) > 1
    public = (value for key, value in content.items() if not key.startswith("_"))
    return is_rows(content) or (not is_description and any(map(is_rows, public)))


def _object_in(file: SourceFile, limit: int) -> dict[str, object] | None:
    """The JSON object that a file holds, or None if it holds anything else or is over `limit`."""
    try:
        content = json.loads(file.content()) if file.size <= limit else None
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
