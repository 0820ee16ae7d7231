"""Notes: the files that hold no rows, such as markers, licences, settings, code and checksums.

This is a list of what may be left out. A file that is on no list here is taken for data.
"""

import json
import re
from collections.abc import Sequence

from batchwire_service.ingest.layouts import names, splits
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_DOCUMENTS = re.compile(r"\.(md|qmd|org|rst|tex|html?|pdf|docx?|odt|rtf|pptx?|svg|eps|drawio)")
_NOTE_SUFFIXES = re.compile(
    r"\.(py[cxi]?|ipynb|sh|bash|bat|ps1|r|rmd|m|jl|pl|rb|lua|sql|[jt]s|css|[ch](pp)?|cc|cu|rs|go"
    r"|java|scala|rproj|mk|slurm|sbatch|jinja2?|j2|proto|avsc|xsd|dtd"
    r"|ya?ml|toml|cfg|conf|ini|env|properties|lock|dvc|names|cff|jsonld|bib|url|torrent|identifier"
    r"|log|out|err|tmp|cache|done|success|ok|metadata|crc|md5(sum)?|sha\d*(sum)?|sfv|sig|asc"
    r"|joblib|ckpt|onnx|gguf)"
)
# The following go by the last word of a name. These mark a note even among files of its format.
_SURE = re.compile(
    "licen[cs]es?|description|dictionary|codebook|config|configuration|h?params|args|schema"
    "|stats|statistics|vocab(ulary)?|merges|tokenizer|submission"
)
_LIKELY = re.compile(
    "copyright|terms|citation|attribution|credits|authors|acknowledge?ments|notes?|about|info"
    "|documentation|datasheet|card|sources?|summary|changelog|changes|todo|version|log|done"
    "|checksums?|md|sha|sums?|hashes|settings|options|(hyper)?parameters|requirements"
    "|(data)?package|croissant|metrics|mean|std|classes|categories|classnames|names|map|mapping"
    "|labelmap|synsets?|wnids"
)
# These name settings, but also a table with a line for each row.
_VAGUE = re.compile("meta|metadata|info|index|manifest|state|dataset|features")
_MODELS = re.compile("model|weights|checkpoint|optimizer|tokenizer|spiece|scaler|best|last|args")
_MODEL_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".h5", ".keras", ".pkl", ".model")
# The most that a note of each kind may weigh.
_MAX_BYTES = dict.fromkeys([".txt", ".json", ".xls", ".xlsx", ".xml", ""], 16 * 2**20)
_MAX_BYTES |= dict.fromkeys([".npy", ".npz", ".pkl", ".pt"], 2**16)
_MAX_UNNAMED_BYTES = 4096
_MAX_AMONG_DATA = 32


def is_note(file: SourceFile) -> bool:
    """Whether a file's name or content shows that it holds no rows."""
    suffix, words = formats.suffix(file), names.words(formats.stem(file))
    if _DOCUMENTS.fullmatch(suffix) or _NOTE_SUFFIXES.fullmatch(suffix) or "~$" in file.relative:
        return True
    if words in (["readme"], ["license"], ["licence"]):
        return formats.BY_SUFFIX.get(suffix) in (None, "text")
    if suffix in _MODEL_SUFFIXES and not names.is_of_labels(file):
        is_model = suffix == ".pth" or "checkpoint" in file.relative
        is_model |= any(map(_MODELS.fullmatch, words))
        if is_model and not splits.named_by(formats.stem(file).removeprefix("training_args")):
            return True
    if formats.BY_SUFFIX.get(suffix) in ("csv", "tsv", "jsonl"):
        # Kaggle's example of a submission has made-up values.
        return "submission" in words or words in (["data", "dictionary"], ["codebook"])
    if file.size > _MAX_BYTES.get(suffix, -1):
        return suffix == ".json" and words[-1:] == ["tokenizer"]
    if suffix == ".json":
        return _is_json_note(file)
    return _is_named_as_note(file) or (not suffix and _may_be_unnamed_note(file))


def lists_names(file: SourceFile) -> bool:
    """Whether a short text file is a list of distinct names, such as those of a table's classes."""
    if formats.suffix(file) != ".txt" or not _may_be_unnamed_note(file):
        return False
    return _is_vocabulary(file.content().decode("utf-8-sig", "replace").strip().splitlines())


def among(files: Sequence[SourceFile]) -> list[SourceFile]:
    """The few notes among files that all have the data's format, such as `vocab.txt` among text.

    One of the data's own files might look like a note by chance, so only the plainest names count.
    But JSON that is one object is no part of JSON data that comes in lines or lists.
    """
    numberless = [file for file in files if not re.search("[0-9]", formats.stem(file))]
    is_json = bool(files) and formats.BY_SUFFIX.get(formats.suffix(files[0])) in ("json", "jsonl")
    if is_json:
        named = [file for file in numberless if formats.suffix(file) == ".json"]
        # Among single records, the settings cannot be told by their form.
        if named and all(map(_is_one_record, files[:_MAX_AMONG_DATA])):
            named = [file for file in named if _SURE.fullmatch(formats.stem(file))]
    else:
        named = [
            file for file in numberless if _is_sure(file) or formats.stem(file).lower() == "notes"
        ]
    found = list(filter(is_note, named)) if len(named) <= _MAX_AMONG_DATA else []
    return found if len(found) < len(files) else []


def _is_sure(file: SourceFile) -> bool:
    return bool(_SURE.fullmatch(_last_word(file))) or "submission" in formats.stem(file).lower()


def _is_named_as_note(file: SourceFile) -> bool:
    """Whether a name ends as a note's does. `train_classes.txt` may have a line for each row."""
    stem = formats.stem(file).lower()
    is_likely = bool(_LIKELY.fullmatch(_last_word(file))) and not splits.named_by(stem)
    return _is_sure(file) or is_likely or stem in ("id2label", "label2id", "added_tokens")


def _last_word(file: SourceFile) -> str:
    """The word that says what a file is: `stats` of `train_stats.json`, but not of `stats_raw`."""
    return "".join(names.words(formats.stem(file))[-1:])


def _may_be_unnamed_note(file: SourceFile) -> bool:
    """Whether a file is small, and is named neither as a shard nor as a split is."""
    stem = formats.stem(file)
    is_shard = re.search("(^|[^A-Z0-9])[0-9]", stem) or splits.named_by(stem)
    is_bare_labels = not formats.suffix(file) and names.is_of_labels(file)
    return file.size <= _MAX_UNNAMED_BYTES and not (is_shard or is_bare_labels)


def _is_json_note(file: SourceFile) -> bool:
    content = _parsed(file)
    last = _last_word(file)
    if isinstance(content, list):
        is_names = _is_named_as_note(file) or _may_be_unnamed_note(file)
        return last == "schema" or (is_names and _is_vocabulary(content))
    if not isinstance(content, dict):
        return False
    if _is_sure(file):
        return True
    if _VAGUE.fullmatch(last) or _is_named_as_note(file):
        is_class_map = _is_named_as_note(file) and all(key.isdigit() for key in content)
        return is_class_map or not _has_rows(content)
    is_plain = not any(isinstance(value, list | dict) for value in content.values())
    is_labels = names.is_of_labels(file) and len(set(map(str, content.values()))) < len(content)
    return _may_be_unnamed_note(file) and is_plain and _is_vocabulary([*content]) and not is_labels


def _is_one_record(file: SourceFile) -> bool:
    content = _parsed(file) if formats.suffix(file) == ".json" else None
    return isinstance(content, dict) and not _has_rows(content)


def _parsed(file: SourceFile) -> object:
    """The value in a JSON file, or None if the file is large or holds anything else."""
    try:
        return json.loads(file.content()) if file.size <= _MAX_BYTES[".json"] else None
    except (ValueError, RecursionError):
        return None


def _is_vocabulary(entries: Sequence[object]) -> bool:
    """Whether entries are distinct names of a few words. The labels of rows would repeat."""
    name = re.compile(r"[^\W\d][^\s\d,;.]*( [^\s\d,;.]+){,3}")
    is_names = all(isinstance(each, str) and name.fullmatch(each.strip()) for each in entries)
    return is_names and len(set(entries)) == len(entries)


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
