"""Adapting batches so that a transformers model respects their padding and packed documents.

Such a model ignores `input_ids_mask`. It finds packed documents by their positions, but not beside
an attention mask, and under FlashAttention only in a batch of one row. None of that gives an error.
"""

import inspect
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from batchwire._trainers.probe import DOCUMENT_IDS, Finding, bounds, configs, probe
from batchwire_proto.errors import BatchwireError
from batchwire_proto.tokens import ATTENTION_MASK, BOUNDS, IGNORED, LABELS, POSITIONS, TOKENS

_TOKENS_MASK, _LABELS_MASK = f"{TOKENS}_mask", f"{LABELS}_mask"
# For these, transformers builds a mask from the positions of any number of rows.
_MASKED_ATTENTION = "sdpa", "eager", "flex_attention"


class ModelInputs:
    """Adapts each batch of one Trainer to its model, before the Trainer counts the labels."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By model, since `model_init` makes a new one for each run.
        self._findings: weakref.WeakKeyDictionary[Any, dict[object, Finding]]
        self._findings = weakref.WeakKeyDictionary()

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        if self._is_data_parallel() and _is_flattened(batch):
            raise _data_parallel_error("is flattened")
        if (_TOKENS_MASK in batch or _LABELS_MASK in batch) and self._is_stock():
            batch = self._with_masks_applied(dict(batch))
        return self._kept_apart(batch) if POSITIONS in batch else batch

    def _is_data_parallel(self) -> bool:
        """Whether the Trainer wraps the model in `DataParallel`, as it does unless quantized."""
        trainer = self._trainer
        return trainer.args.n_gpu > 1 and not any(
            getattr(trainer.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)
        )

    def _base_model(self) -> Any:
        """The model within any wrapper, such as those of `torch.compile` and PEFT."""
        model = self._trainer.accelerator.unwrap_model(
            self._trainer.model, keep_torch_compile=False
        )
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def parameters(self) -> list[str]:
        """The names of the arguments that the model takes."""
        return list(inspect.signature(type(self._base_model()).forward).parameters)

    def _is_stock(self) -> bool:
        """Whether only transformers' own code will see the batch. Other code may read the masks."""
        kind = type(self._trainer)
        steps = kind.compute_loss, kind.training_step, kind.prediction_step
        owners = "transformers", __package__
        functions = type(self._base_model()).forward, *steps
        return all(function.__module__.startswith(owners) for function in functions)

    def _with_masks_applied(self, batch: dict[str, Any]) -> dict[str, Any]:
        if _TOKENS_MASK in batch and ATTENTION_MASK in self.parameters():
            batch.setdefault(ATTENTION_MASK, batch.pop(_TOKENS_MASK).long())
        real, labels = batch.pop(_LABELS_MASK, None), batch.get(LABELS)
        if real is not None and _are_ids(labels, real) and self._trainer.compute_loss_func is None:
            batch[LABELS] = batch[LABELS].masked_fill(~real.bool(), IGNORED)
        return batch

    def _kept_apart(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        positions, mask = batch[POSITIONS], batch.get(ATTENTION_MASK, batch.get(_TOKENS_MASK))
        found = configs(self._trainer.model)
        if not (found and isinstance(positions, torch.Tensor) and positions.dim() == 2):
            return batch
        if mask is not None and getattr(mask, "shape", None) != positions.shape:
            return batch  # It says itself which token attends to which.
        real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask.bool()
        real = real.to(positions.device)
        first = positions == 0
        # Some real token at position 0 comes after another real one.
        is_packed = bool((first & real & (real.cumsum(1) > 1)).any())
        if is_packed and self._is_data_parallel():
            raise _data_parallel_error("packs several documents into a row")
        attention = found[0].get_text_config()._attn_implementation
        # Ranks probe together, so none may wait until its own batch is packed.
        if not is_packed and self._trainer.accelerator.num_processes == 1:
            return batch
        finding = self._finding(attention, batch)
        if not is_packed or not self._admits(finding, attention, len(positions)):
            return batch

        batch = dict(batch)
        if mask is not None:
            batch.pop(ATTENTION_MASK, None)
            batch[POSITIONS] = positions = _isolated(positions, real)
        if batch.get("use_cache"):
            batch["use_cache"] = False
        if attention not in _MASKED_ATTENTION and len(positions) > 1 and BOUNDS[0] not in batch:
            batch |= bounds(positions)
        if _are_ids(batch.get(LABELS), positions) and self.predicts_next_token():
            batch[LABELS] = batch[LABELS].masked_fill(first.to(batch[LABELS].device), IGNORED)
        return batch

    def _finding(self, attention: str, batch: Mapping[str, Any]) -> Finding:
        trainer, keys = self._trainer, frozenset(batch.keys() & {BOUNDS[0], DOCUMENT_IDS})
        known = self._findings.setdefault(trainer.model, {})
        if (attention, keys) not in known:
            bound_many = attention not in _MASKED_ATTENTION
            finding = probe(trainer.model_wrapped, trainer.args.device, keys, bound_many=bound_many)
            known[attention, keys] = finding
        return known[attention, keys]

    def _admits(self, finding: Finding, attention: str, rows: int) -> bool:
        """Whether the model keeps documents apart. False if unknown. Raises if it mixes them."""
        name = type(self._base_model()).__name__
        if finding.untested:
            warnings.warn(
                f"Cannot check that {name} keeps packed documents apart ({finding.untested}), "
                "so its batches go to it as they are.",
                stacklevel=2,
            )
        elif fault := finding.many_rows if rows > 1 else finding.one_row:
            remedy = (
                "Use another model or attn_implementation, or pad unpacked rows with Tensors()."
                if finding.one_row
                else "Give the Loader collate_fn=batchwire.Tensors(flatten=True)."
            )
            raise BatchwireError(
                f"This batch packs several documents into a row, but {name} with {attention} "
                f"attention in transformers {transformers.__version__} {fault}. {remedy} "
                f"To attend across documents on purpose, leave {POSITIONS!r} out of the batch."
            )
        return not finding.untested

    def predicts_next_token(self) -> bool:
        """Whether the model is a causal one of transformers: it shifts labels and ignores -100."""
        model = self._base_model()
        is_ours = isinstance(model, transformers.PreTrainedModel)
        return is_ours and model.can_generate() and not model.config.is_encoder_decoder


def _is_flattened(batch: Mapping[str, Any]) -> bool:
    """Whether a batch has bounds or offsets, which count across all of its rows."""
    offsets = (batch.get(f"{key}_offsets") for key in batch)
    return BOUNDS[0] in batch or any(getattr(each, "ndim", 0) == 1 for each in offsets)


def _data_parallel_error(fault: str) -> BatchwireError:
    return BatchwireError(
        f"This batch {fault}, but one process sees several GPUs, so the Trainer would divide it "
        "among them with DataParallel, which cuts the documents' bounds in two. Start a process "
        "for each GPU with torchrun, or show it only one with CUDA_VISIBLE_DEVICES."
    )


def _are_ids(labels: Any, like: torch.Tensor) -> bool:
    is_tensor = isinstance(labels, torch.Tensor)
    return is_tensor and labels.shape == like.shape and labels.dtype in (torch.int32, torch.int64)


def _isolated(positions: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Gives each masked token position 0, so that the positions do the attention mask's work."""
    if (real[:, 1:] & ~real[:, :-1] & (positions[:, 1:] != 0)).any():
        raise BatchwireError(
            f"This packed batch has an {ATTENTION_MASK} that hides tokens inside a document, and "
            "with one transformers attends across documents. Leave it out, or give a 4-D mask."
        )
    return positions.masked_fill(~real, 0)
