"""Refusing the options of TRL that act on a dataset, whose rows a loader has already made."""

import warnings
from collections.abc import Mapping
from typing import Any

from batchwire_proto.errors import OptionError

_LABELS_DECIDE = "The `labels` decide, and `tokenize.chat` learns only the assistant's answers"
_PACK = "Give the dataset the setting `pack`"
# For each option, the values with which it does nothing, and what takes its place.
_REPLACED: dict[str, tuple[tuple[object, ...], str]] = {
    "packing": ((False,), _PACK),
    "eval_packing": ((False,), _PACK),
    "padding_free": ((False,), "For SFT, give the Loader collate_fn=Tensors(flatten=True)"),
    "pad_to_multiple_of": (("auto",), "Give the Loader collate_fn=Tensors(pad_to_multiple=...)"),
    "truncation_mode": (("keep_start",), "The dataset setting `tokenize.max_length` cuts rows"),
    "shuffle_dataset": ((False,), "Give the Loader shuffle=True"),
    "dataset_text_field": (("text",), "Give the dataset the setting `tokenize.column`"),
    "chat_template_path": ((), "Give the dataset the setting `tokenize.chat_template`"),
    "formatting_func": ((), "Give the dataset the setting `tokenize.chat_template`, or a `map`"),
    "eos_token": ((), "The server takes the `eos_token` of the tokenizer's tokenizer_config.json"),
    "assistant_only_loss": ((False,), _LABELS_DECIDE),
    "completion_only_loss": ((), _LABELS_DECIDE),
    "precompute_ref_log_probs": ((False,), "The reference model is run in each step"),
}
# Those that matter also where only evaluation has a loader.
FOR_EVALUATION = "eval_packing", "precompute_ref_log_probs"


def refuse_replaced(options: Mapping[str, Any]) -> None:
    for name, (harmless, remedy) in _REPLACED.items():
        if options.get(name) not in (None, *harmless):
            raise OptionError(f"{name} cannot work with a Loader. Leave it out. {remedy}.")


def check_length(args: Any, length: int) -> None:
    """Raises for a row that is longer than `max_length`, or warns if that is TRL's default."""
    if args.max_length is None or length <= args.max_length:
        return
    message = (
        f"max_length={args.max_length} cannot cut a Loader's rows, and some are longer. Set it to "
        "None, or cut rows with the dataset setting `tokenize.max_length`."
    )
    if args.max_length != type(args).max_length:
        raise OptionError(message)
    warnings.warn(f"{message} They are trained on whole.", stacklevel=1)
