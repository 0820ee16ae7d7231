"""TRL's trainers, fed by loaders."""

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import datasets
import torch
import trl

from batchwire._data import lengths
from batchwire._data.dataset import Dataset
from batchwire._data.mixture import Mixture
from batchwire._loader.loader import Loader
from batchwire._trainers.losses import step_weights
from batchwire._trainers.probe import DOCUMENT_IDS
from batchwire._trainers.trainer import Trainer, replaced
from batchwire._trainers.trl_options import FOR_EVALUATION, check_length, refuse_replaced
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError
from batchwire_proto.tokens import (
    ATTENTION_MASK,
    BOUNDS,
    IGNORED,
    LABELS,
    LONGEST,
    PAIR_LABELS,
    PAIR_TOKENS,
    POSITIONS,
    SIDES,
    TOKENS,
)

_COMPLETION_MASK = "completion_mask"


class _TrlTrainer(Trainer):
    """Takes loaders past TRL's constructor, which wants a `datasets.Dataset` to prepare."""

    # TRL's own class, and the column whose lengths `max_length` is held against.
    _stock: Any
    _tokens: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = inspect.signature(self._stock).parameters
        given = dict(**dict(zip(names, args, strict=False)), **kwargs)
        if isinstance(given.get("train_dataset"), Dataset | Mixture):
            raise OptionError("train_dataset takes a Loader: give batchwire.Loader(dataset, ...).")
        self._stand_in = None
        if isinstance(loader := given.get("train_dataset"), Loader):
            config = given.get("args")
            refuse_replaced(given | (vars(config) if config else {}))
            if hasattr(config, "pad_to_multiple_of"):
                # TRL may turn "auto" into a number, which the next trainer would refuse.
                cast(Any, config).pad_to_multiple_of = None
            given["train_dataset"] = self._stand_in = _stand_in(loader)
        super().__init__(**given)
        self._own_collator = None if given.get("data_collator") else self.data_collator
        if isinstance(loader, Loader):
            self.train_dataset = cast(Any, loader)
            self._check_longest(loader)
            _check_vocabulary(loader, self.processing_class)

    def _prepare_dataset(self, dataset: Any, processing: Any, args: Any, *more: Any) -> Any:
        if not isinstance(dataset, Loader) and dataset is not self._stand_in:
            return cast(Any, super())._prepare_dataset(dataset, processing, args, *more)
        refuse_replaced({name: getattr(args, name, None) for name in FOR_EVALUATION})
        if isinstance(dataset, Loader):
            _check_vocabulary(dataset, processing)
        return dataset

    def _check_longest(self, loader: Loader) -> None:
        """Checks `max_length` now, and not hours later, if the servers know the rows' lengths."""
        longest = 0
        for part in loader.dataset._source.parts:
            with contextlib.suppress(OptionError, KeyError):
                sides = 1 + stats_of(part.routing.schema.field(self._tokens)).pair
                longest = max(longest, lengths.longest(part, self._tokens).length // sides)
        check_length(self.args, longest)

    def _is_default(self, collator: object) -> bool:
        return collator is self._own_collator


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, which also takes a `Loader` as `batchwire.huggingface.Trainer` does.

    Its batches have `input_ids`, and may be padded, packed or flattened. Without `labels`, every
    token is learned. An option that would have TRL prepare the rows is refused.
    """

    _stock, _tokens = trl.SFTTrainer, TOKENS

    def _adapted(self, batch: Any) -> Any:
        _require(batch, [TOKENS], "Give the dataset the setting `tokenize`")
        masks = {_COMPLETION_MASK, "assistant_masks"} & batch.keys()
        if masks and LABELS not in batch:
            raise OptionError(
                f"SFTTrainer would learn every token, with no regard to {min(masks)!r}. Store "
                "`labels`, or make them in a collate_fn."
            )
        tokens, real, labels = _sequences(batch, "")
        check_length(self.args, batch.get(LONGEST[0]) or int(real.sum(1).max()))
        inputs = {**batch, TOKENS: tokens, LABELS: labels}
        inputs.pop(f"{LABELS}_mask", None)
        if inputs.pop(f"{TOKENS}_mask", None) is not None or POSITIONS not in inputs:
            inputs.setdefault(ATTENTION_MASK, real)
        if self.args.remove_unused_columns:
            used = {*self._model_inputs.parameters(), *BOUNDS, *LONGEST, DOCUMENT_IDS, POSITIONS}
            inputs = {key: value for key, value in inputs.items() if key in used}
        return super()._adapted(inputs)

    def _reject_skip_prepare_without_labels(self, named: dict[str, Any], *more: Any) -> None:
        """Keeps TRL from reading a batch of a loader, to see its columns."""
        others = {name: each for name, each in named.items() if not isinstance(each, Loader)}
        super()._reject_skip_prepare_without_labels(others, *more)


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, which also takes a `Loader` as `batchwire.huggingface.Trainer` does.

    Its batches are the padded preference pairs of `tokenize.chat`. Under `max_tokens` all pairs of
    an update count alike. An option that would have TRL prepare the rows is refused.
    """

    _stock, _tokens = trl.DPOTrainer, PAIR_TOKENS[0]

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's loss. Its metrics are gathered from ranks whose batches may differ in size."""
        gather = functools.partial(_gather_uneven, self.accelerator, self.accelerator.gather)
        with replaced(self.accelerator, {"gather": gather}):
            return super().compute_loss(*args, **kwargs)

    def _adapted(self, batch: Any) -> Any:
        """The chosen rows followed by the rejected ones, as TRL's collator lays them out."""
        remedy = (
            "Set `tokenize.chat` for a dataset with the columns 'chosen' and 'rejected'. If it has "
            "'messages' or 'completion' too, leave that out with the dataset setting `columns`"
        )
        _require(batch, [*PAIR_TOKENS, *PAIR_LABELS], remedy)
        for key in (batch.keys() - {TOKENS, LABELS}) & set(self._model_inputs.parameters()):
            raise OptionError(
                f"DPOTrainer gives the model only a Loader's tokens, so it would not see {key!r}. "
                "To train without that, leave it out with Dataset(columns=...)."
            )
        chosen, rejected = (_sequences(batch, f"{side}_") for side in SIDES)
        tokens, real, labels = map(_stacked, chosen, rejected, (0, 0, IGNORED))
        check_length(self.args, int(real.sum(1).max()))
        return {TOKENS: tokens, ATTENTION_MASK: real, _COMPLETION_MASK: (labels != IGNORED).long()}

    def _loss_weights(self, loader: Loader, batches: list[Any]) -> list[float]:
        """Ranks count by their pairs, so that a short last step is the same on any number."""
        groups = [batches] if loader.max_tokens else [[batch] for batch in batches]
        return [weight for group in groups for weight in step_weights(self, group)]

    def _loss_terms(self, batch: Any) -> int:
        return len(batch[TOKENS]) // 2


def _stand_in(loader: Loader) -> Any:
    """A dataset of one row, from which TRL tells what kind of data it trains on."""
    row: dict[str, Any] = {TOKENS: [0], LABELS: [0]}
    # Only the labels of `tokenize.chat` have a fill.
    if any(stats_of(field).fill for field in loader.dataset._source.routing.schema):
        # TRL then makes the saved model stop at the template's end of a turn, and scores only the
        # completions of any dataset that it prepares for evaluation.
        row["prompt"] = row["completion"] = [{"role": "user", "content": ""}]
    return datasets.Dataset.from_list([row])


def _check_vocabulary(loader: Loader, processing: Any) -> None:
    """Raises if a server's ids stand for other tokens than in the model's tokenizer."""
    tokenizer = getattr(processing, "tokenizer", processing)
    # Other kinds of tokenizer may spell the same tokens differently.
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return
    for part in loader.dataset._source.parts:
        for number, token in sorted(part.description.landmarks.items()):
            if (own := backend.id_to_token(number)) != token:
                raise OptionError(
                    f"Dataset {part.name!r} was tokenized for another model: its id {number} is "
                    f"{token!r}, and the model's is {own!r}. Set the dataset's "
                    f"`tokenize.tokenizer` to that of {tokenizer.name_or_path or 'the model'}, "
                    "and restart the server."
                )


def _require(batch: Any, keys: Sequence[str], remedy: str) -> None:
    """Raises unless a batch has a tensor of rows of tokens under each of these keys."""
    found = list(batch) if isinstance(batch, Mapping) else []
    for key in keys:
        if key not in found:
            raise OptionError(f"This trainer needs {key!r}, and the batch has {found}. {remedy}.")
        if not isinstance(batch[key], torch.Tensor) or batch[key].dim() != 2:
            raise OptionError(
                f"This trainer needs {key!r} as a padded tensor of shape [rows, tokens]. Leave out "
                "the Loader's collate_fn, or pad in it."
            )


def _sequences(batch: Mapping[str, Any], prefix: str) -> tuple[torch.Tensor, ...]:
    """A batch's tokens, their attention mask and their labels. `prefix` begins their keys."""
    tokens = batch[prefix + TOKENS].long()
    real = batch.get(prefix + ATTENTION_MASK, batch.get(f"{prefix}{TOKENS}_mask"))
    # A mask of four dimensions marks no padding.
    real = torch.ones_like(tokens) if real is None or real.dim() != 2 else real.long()
    labels = batch.get(prefix + LABELS, tokens)
    if getattr(labels, "shape", None) != tokens.shape:
        raise OptionError(
            f"{prefix + LABELS!r} must have one label for each token. If it is something else, "
            "leave it out with Dataset(columns=...)."
        )
    return tokens, real, labels.long().masked_fill(real == 0, IGNORED)


def _stacked(top: torch.Tensor, bottom: torch.Tensor, fill: int) -> torch.Tensor:
    width = max(top.shape[1], bottom.shape[1])
    pad = functools.partial(torch.nn.functional.pad, value=fill)
    return torch.cat([pad(each, (0, width - each.shape[1])) for each in (top, bottom)])


def _gather_uneven(accelerator: Any, gather: Any, values: torch.Tensor) -> Any:
    """The values of all ranks end to end, where `gather` needs equally many from each."""
    if not values.dim():
        return gather(values)
    marked = torch.stack([values.detach(), torch.ones_like(values)], 1)
    found, is_real = gather(accelerator.pad_across_processes(marked)).unbind(1)
    return found[is_real.bool()]
