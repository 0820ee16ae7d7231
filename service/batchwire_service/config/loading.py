"""Loading the settings. Flags overrule variables, which overrule `batchwire.toml`."""

import os
import re
import shlex
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from batchwire_proto.errors import OptionError, choices
from batchwire_service.config.code import Declared
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.storage import sources, urls

DEFAULT_CONFIG = Path("batchwire.toml")
_PYTHON = "python:"
_PATHS = ("cache_dir", "token_file", "tls_cert", "tls_key", "tls_client_ca")
# Settings that no longer exist, each with the advice for a file that turns it off.
_REMOVED = {
    "majority_type": "Delete it. A JSON key has the kind of value that most rows give it.",
    "pack.carry": "Delete it. To pack only the tokens, leave the other lists out of `columns`.",
}


def load(
    paths: Sequence[str], config: Path | None, flags: Mapping[str, Any]
) -> tuple[Settings, dict[str, DatasetSettings]]:
    """Reads the server's settings, and each dataset's by its name.

    Args:
        paths: The command line's datasets, each as `PATH` or `NAME=PATH`.
        config: The settings file. The default is `batchwire.toml`, if there is one.
        flags: The command line's options, with None for each that was not given.
    """
    config = config or (DEFAULT_CONFIG if DEFAULT_CONFIG.is_file() else None)
    in_file = _read(config) if config else {}
    tables = in_file.pop("datasets", {})
    origin = f" in {config}" if config else ""
    settings = server_settings(flags, in_file, origin)
    named = _name_paths(paths or shlex.split(os.environ.get("BATCHWIRE_PATHS", "")))
    for name, path in named.items():
        table = {k: v for k, v in tables.get(name, {}).items() if k not in ("path", "source")}
        tables[name] = {**table, "path": path}
    return settings, {name: dataset_settings(name, table, origin) for name, table in tables.items()}


def server_settings(
    flags: Mapping[str, Any], in_file: Mapping[str, Any] | None = None, origin: str = ""
) -> Settings:
    """Checks and joins the server's flags, variables and file. Errors name the file by `origin`."""
    given = {key: value for key, value in flags.items() if value is not None}
    filed = {key: value for key, value in (in_file or {}).items() if not _variable(key)}
    if _variable("token"):
        filed.pop("token_file", None)
    try:
        return Settings(**{**filed, **given})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key in given:
            where = f"--{key.replace('_', '-')}"
        else:
            where = f"{key!r}{origin}" if key in filed else f"BATCHWIRE_{key.upper()}"
        raise OptionError(_explain(error, where, [*Settings.model_fields, "datasets"])) from None


def dataset_settings(name: str, table: Mapping[str, Any], origin: str = "") -> DatasetSettings:
    """Checks one dataset's table. Raises an `OptionError` that names the setting at fault."""
    if not name or not name.isprintable():
        raise OptionError(f"{name!r} cannot name a dataset. Give one with NAME=PATH.")
    try:
        return DatasetSettings(**_without_removed(_with_source(table)))
    except ValidationError as error:
        place = [str(part) for part in error.errors()[0]["loc"]]
        inner = _table_of(place[0]) if len(place) > 1 else None
        key = ".".join(place[: 3 if inner is Declared else 2 if inner else 1])
        where = f"{key!r} of dataset {name!r}{origin}" if key else f"dataset {name!r}{origin}"
        if key in _REMOVED:
            raise OptionError(f"The setting {where} has been removed. {_REMOVED[key]}") from None
        raise OptionError(
            _explain(error, where, list((inner or DatasetSettings).model_fields))
        ) from None


def _table_of(setting: str) -> type[BaseModel] | None:
    """The model of a dataset setting that is a table of further keys."""
    kinds = get_args(DatasetSettings.model_fields[setting].annotation)
    return next((kind for kind in kinds if hasattr(kind, "model_fields")), None)


def _without_removed(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """A dataset's table, less the removed settings whose values give the same rows as today."""
    kept = dict(table)
    if kept.get("majority_type") is True or kept.get("on_error") != "skip":
        kept.pop("majority_type", None)
    if isinstance(pack := kept.get("pack"), Mapping) and pack.get("carry") is True:
        kept["pack"] = {key: value for key, value in pack.items() if key != "carry"}
    return kept


def _source_in(path: object) -> str | None:
    """The source that a path `python:module:function` names, unless a file has that name."""
    if isinstance(path, str) and path.startswith(_PYTHON) and not sources.exists(path):
        return path.removeprefix(_PYTHON)
    return None


def _with_source(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """A dataset's table, with `source` in place of a `path` that begins with `python:`."""
    if (source := _source_in(table.get("path"))) is None or "source" in table:
        return table
    return {key: value for key, value in table.items() if key != "path"} | {"source": source}


def _variable(key: str) -> str | None:
    """The value of the environment variable for one of the server's settings, if it is set."""
    return os.environ.get(f"BATCHWIRE_{key.upper()}") if key in Settings.model_fields else None


def _explain(error: ValidationError, where: str, known: list[str]) -> str:
    """Words pydantic's first error for a user. `known` has the names to suggest for a typo."""
    problem = error.errors()[0]
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting {where}. {choices(str(problem['loc'][-1]), known)}"
    if problem["type"] == "missing":
        return f"The setting {where} is required."
    # These values are not shown: a whole table, which has no place, and any that may be secret.
    hidden = ((), ("token",), ("path",), ("endpoint",), ("source_args",))
    shown = "" if problem["loc"][:1] in hidden else f" {problem['input']!r}"
    message = f"Bad value{shown} for {where}: {problem['msg']}."
    if problem["type"].startswith("byte_size"):
        message += " Write a size such as 512MiB or 2GiB."
    if str(problem["input"]).startswith("tcp://"):
        message += (
            " Kubernetes sets this variable when a Service is named batchwire:"
            " set `enableServiceLinks: false` on the pod."
        )
    return message


def _read(config: Path) -> dict[str, Any]:
    """Reads a settings file, and makes its relative paths start from the file's folder."""
    try:
        table = tomllib.loads(config.read_text("utf-8-sig"))
    except OSError as error:
        raise OptionError(f"Cannot read the config file {config}: {error.strerror}.") from None
    except ValueError as error:
        raise OptionError(f"{config} is not valid TOML: {error}.") from None
    datasets = table.get("datasets", {})
    if not isinstance(datasets, dict) or not all(isinstance(d, dict) for d in datasets.values()):
        raise OptionError(
            f"In {config}, write each dataset as a [datasets.NAME] table with a path."
        )
    datasets.update({name: _with_source(dataset) for name, dataset in datasets.items()})
    for key in _PATHS:
        _anchor(table, key, config.parent)
    for dataset in datasets.values():
        if not urls.scheme(str(dataset.get("path"))):
            _anchor(dataset, "path", config.parent)
        _anchor_code(dataset, config.parent)
    return table


def _anchor(table: dict[str, Any], key: str, folder: Path) -> None:
    """Makes the path at `key`, if there is one, start from `folder`."""
    if isinstance(path := table.get(key), str) and path:
        table[key] = str(folder / Path(path).expanduser())


def _anchor_code(dataset: dict[str, Any], folder: Path) -> None:
    """Lets a dataset find its tokenizer, chat template and modules in the config file's folder."""
    given = dataset.get("tokenize")
    owner, key = (given, "tokenizer") if isinstance(given, dict) else (dataset, "tokenize")
    if isinstance(owner.get(key), str) and (folder / owner[key]).exists():
        owner[key] = str(folder / owner[key])
    if isinstance(given, dict):
        _anchor(given, "chat_template", folder)
    if dataset.keys() & {"source", "map", "transform"}:
        sys.path.append(str(folder.absolute()))


def default_name(path: str) -> str:
    """The name of a dataset that is given by its path alone."""
    if source := _source_in(path):
        return source.rpartition(":")[2] or source
    # Errors show the name, which could otherwise be a piece of a secret.
    _check_url(path)
    return sources.default_name(path)


def _check_url(path: str) -> None:
    try:
        urls.checked_path(path)
    except ValueError as error:
        raise OptionError(f"Bad path: {error}.") from None


def _name_paths(arguments: Sequence[str]) -> dict[str, str]:
    """The path of each dataset by its name, from arguments of the form `PATH` or `NAME=PATH`."""
    named: dict[str, str] = {}
    for argument in arguments:
        split = re.fullmatch(r"([^=*?\[]+)=(.*)", argument, re.DOTALL)
        # A folder such as year=2024 is a path, not a name.
        if (
            split
            and not sources.exists(argument)
            and ("/" not in split[1] or sources.exists(split[2]))
        ):
            name, path = split.groups()
            _check_url(path)
        else:
            name, path = default_name(argument), argument
        if name in named:
            raise OptionError(
                f"{named[name]} and {path} would both be named {name!r}. "
                "Name them with NAME=PATH, or quote a glob to serve its files as one dataset."
            )
        named[name] = path
    return named
