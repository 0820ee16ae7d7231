"""Loading a tokenizer, with what the files beside it say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.core.errors import DataError, missing_extra

_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizers.Tokenizer`, and its tokenizer_config.json or else an empty dict."""

    backend: Any
    config: Mapping[str, Any]

    @property
    def end_token(self) -> str | None:
        token = self.config.get("eos_token")
        return token.get("content") if isinstance(token, dict) else token

    def stamp(self) -> object:
        """The cache is built again when this changes."""
        return json.dumps([json.loads(self.backend.to_str()), self.config], sort_keys=True)


def load(settings: TokenizeSettings) -> Tokenizer:
    """From a file, a folder with a tokenizer.json, or the Hub."""
    with missing_extra("text", "tokenize"):
        import tokenizers
    if not hasattr(tokenizers.Tokenizer, "no_padding"):
        raise DataError(
            "`tokenize` needs tokenizers below 1.0. Run `pip install 'batchwire[text]'`."
        )
    name = settings.tokenizer
    try:
        file, config = _files(name)
        backend = tokenizers.Tokenizer.from_file(str(file))
        described = json.loads(config.read_bytes()) if config else {}
    except Exception as error:  # The library raises plain exceptions.
        raise DataError(
            f"Cannot load the tokenizer {name!r}: {str(error).splitlines()[0].rstrip('.')}. "
            "Give a tokenizer.json file, or the name of a model on the Hugging Face Hub."
        ) from error
    # A saved tokenizer may carry these, and would then cut or pad without a word.
    backend.no_padding()
    backend.no_truncation()
    return Tokenizer(backend, described)


def _files(name: str) -> tuple[Path, Path | None]:
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not (path.exists() or name.endswith(".json") or name.startswith(("/", ".", "~"))):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(name, allow_patterns=["tokenizer.json", _CONFIG])
        path = Path(folder, "tokenizer.json")
    config = path.with_name(_CONFIG)
    return path, config if config.exists() else None
