"""Loading a tokenizer, with what the files beside it say.

Plain text is tokenized by tokenizer.json alone. For `chat`, whose tokens are those of transformers,
the other files also give the templates and may add tokens.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.core.errors import DataError, missing_extra

log = logging.getLogger(__name__)

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# The names of templates. The second, if there is one, is for rows with tools.
DEFAULT, TOOL_USE = "default", "tool_use"

_LANDMARKS = 8
_TEMPLATE_FILES = {
    DEFAULT: "chat_template.jinja",
    TOOL_USE: "additional_chat_templates/tool_use.jinja",
}
# For these types of model, transformers ignores the class that the config names.
_AS_SAVED = ("granite", "gpt_bigcode")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Gives the file of some name that lies beside tokenizer.json, if there is one.
_Beside = Callable[[str], Path | None]


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer, and what is known of its use.

    Attributes:
        backend: A `tokenizers.Tokenizer`.
        special_tokens: Their texts, by such names as `eos_token`.
        templates: The chat templates by name. They are read only for `chat`.
        sanitizes: A control token that a message spells is tokenized as plain text.
        listed_control_tokens: The config's `chat_control_tokens`, if it has them.
    """

    backend: Any
    special_tokens: Mapping[str, str]
    templates: Mapping[str, str]
    sanitizes: bool = False
    listed_control_tokens: Sequence[str] | None = None

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        """The state to pickle, with `encode_special_tokens`, which the backend's own omits."""
        return vars(self), self.backend.encode_special_tokens

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self.backend.encode_special_tokens = state[1]

    @cached_property
    def largest_id(self) -> int:
        ids: list[int] = [*self.backend.get_vocab().values(), *self.backend.encode("").ids]
        return max(ids, default=0)

    def landmarks(self) -> list[tuple[int, str]]:
        """Gives a few evenly spaced ids with their tokens, which tell vocabularies apart.

        None lies near an end, where the variants of one model rename reserved tokens.
        """
        size = self.backend.get_vocab_size(with_added_tokens=False)
        ids = (size * (2 * n + 1) // (2 * _LANDMARKS) for n in range(_LANDMARKS))
        return [(each, token) for each in ids if (token := self.backend.id_to_token(each))]

    @property
    def end_token(self) -> str | None:
        return self.special_tokens.get("eos_token")

    def end_id(self, chosen: str | None) -> int | None:
        """The id of the `chosen` token, or else of the config's end token or a usual one."""
        chosen = chosen or self.end_token
        found = map(self.backend.token_to_id, [chosen] if chosen else _USUAL_END_TOKENS)
        return next((int(each) for each in found if each is not None), None)

    def control_tokens(self, literals: Sequence[str]) -> list[str]:
        """The special tokens, and the added ones that the config lists or else a template has."""
        listed, written = self.listed_control_tokens, "\0".join(literals)

        def is_control(text: str) -> bool:
            return text in written and not text.isspace() if listed is None else text in listed

        added = self.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special or is_control(token.content)]

    def stamp(self) -> object:
        """All that decides the tokens. The cache is built again when it changes."""
        backend = [self.backend.to_str(), self.backend.encode_special_tokens]
        backend += [self.listed_control_tokens] * self.sanitizes
        return json.dumps([backend, self.special_tokens, self.templates], sort_keys=True)


def load(settings: TokenizeSettings) -> Tokenizer:
    """Loads the tokenizer from a file, a folder with a tokenizer.json, or the Hub."""
    with missing_extra("text", "tokenize"):
        import tokenizers
    if not hasattr(tokenizers.Tokenizer, "no_padding"):
        raise DataError(
            "`tokenize` needs tokenizers below 1.0. Run `pip install 'batchwire[text]'`."
        )
    name = settings.tokenizer
    try:
        file, beside = _locate(name)
        backend = tokenizers.Tokenizer.from_file(str(file))
        config = _config(beside)
        named = _special_tokens(config)
        templates = {}
        if settings.chat:
            _add_tokens(backend, config)
            _follow_class(backend, config, beside)
            templates = _given(settings.chat_template) or _templates(config, beside)
    except DataError:
        raise
    except Exception as error:  # The library raises plain exceptions.
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DataError(
            f"Cannot load the tokenizer {name!r}: {reason}. "
            "Give a tokenizer.json file, or the name of a model on the Hugging Face Hub."
        ) from error
    # A saved tokenizer may carry these, and would then cut or pad without a word.
    backend.no_padding()
    backend.no_truncation()
    if settings.max_length and not settings.chat:
        backend.enable_truncation(settings.max_length)
    special = {key: _text(token) for key, token in named.items()}
    sanitizes = settings.chat and bool(config.get("sanitize_control_tokens"))
    return Tokenizer(backend, special, templates, sanitizes, config.get("chat_control_tokens"))


def _locate(name: str) -> tuple[Path, _Beside]:
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.exists() or name.endswith(".json") or name.startswith(("/", ".", "~")):
        return path, lambda other: file if (file := path.parent / other).is_file() else None
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(name, "tokenizer.json"))
    return path, partial(_from_hub, name, path.parent.name)


def _from_hub(repository: str, commit: str, name: str) -> Path | None:
    """Fetches a file from the Hub, if it exists. By `commit`, a cached one needs no request."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if (known := try_to_load_from_cache(repository, name, revision=commit)) is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(repository, name, revision=commit))
    except LocalEntryNotFoundError as error:
        # A mirror may say that a file is absent by the status alone.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != HTTPStatus.NOT_FOUND and not constants.HF_HUB_OFFLINE:
            log.warning("Cannot ask the Hub for %s of %s. Going on without it.", name, repository)
    except EntryNotFoundError:
        pass
    return None


def _object_in(file: Path | None) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise DataError(f"{file} is not valid JSON: {error}. Correct or remove it.") from None
    if not isinstance(found, dict):
        raise DataError(f"{file} is not a JSON object. Correct or remove it.")
    return found


def _config(beside: _Beside) -> dict[str, Any]:
    config = _object_in(beside("tokenizer_config.json"))
    if "added_tokens_decoder" not in config:
        config |= _object_in(beside("special_tokens_map.json"))
    return config


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's special tokens by name. Each is a text, or an object with text and flags."""
    named = {key: token for key, token in config.items() if key.endswith("_token")}
    for extra in map(config.get, ("model_specific_special_tokens", "extra_special_tokens")):
        named |= extra if isinstance(extra, dict) else {}
    return {key: token for key, token in named.items() if token and isinstance(token, str | dict)}


def _text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token.get("content", ""))


def _add_tokens(backend: Any, config: Mapping[str, Any]) -> None:
    """Adds the tokens that the config names and tokenizer.json lacks, so that none is split."""
    from tokenizers import AddedToken

    def added(token: Any, **fixed: bool) -> Any:
        flags = {} if isinstance(token, str) else {k: token[k] for k in _TOKEN_FLAGS if k in token}
        return AddedToken(_text(token), **flags | fixed)

    numbered = config.get("added_tokens_decoder") or {}
    backend.add_tokens([added(numbered[number]) for number in sorted(numbered, key=int)])
    # A new token gets the next id, so this is in the order that transformers takes.
    named = _special_tokens(config)
    first = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    special = [named[key] for key in dict.fromkeys([*first, *named]) if key in named]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special += extra if isinstance(extra, list) else []
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([added(each, special=True) for each in special if _text(each) not in known])
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))


def _follow_class(backend: Any, config: Mapping[str, Any], beside: _Beside) -> None:
    """Splits text as the config's class does in transformers 5, which overrules tokenizer.json."""
    from tokenizers.pre_tokenizers import ByteLevel, Metaspace

    def model_type() -> str:
        return str(_object_in(beside("config.json")).get("model_type", ""))

    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    saved = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    steps = [each.get("type") for each in saved.get("pretokenizers", [saved])]
    adds_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer" and steps == ["Digits", "ByteLevel"]:
        if not model_type().startswith(_AS_SAVED):
            backend.pre_tokenizer = ByteLevel(add_prefix_space=bool(adds_space))
    elif name == "LlamaTokenizer" and "ByteLevel" not in steps and model_type() in ("", "llama"):
        scheme = "never" if adds_space is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = Metaspace(prepend_scheme=scheme, split=False)


def _templates(config: Mapping[str, Any], beside: _Beside) -> dict[str, str]:
    files = {name: file for name, path in _TEMPLATE_FILES.items() if (file := beside(path))}
    if files:
        return {name: _read_template(file) for name, file in files.items()}
    given = config.get("chat_template") or {}
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {DEFAULT: given} if isinstance(given, str) else dict(given)


def _given(path: str | None) -> dict[str, str]:
    if path and ("{%" in path or "{{" in path):
        raise DataError("`tokenize.chat_template` is the name of a file. Save the template in one.")
    return {DEFAULT: _read_template(Path(path).expanduser())} if path else {}


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(
            f"Cannot read the chat template {file}: {reason}. "
            "Give `tokenize.chat_template` a Jinja file in UTF-8."
        ) from None
