"""The `Trainer` of transformers, fed by loaders."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import transformers
from accelerate.utils import gather_object

from batchwire._loader.frameworks import NoLengthError
from batchwire._loader.loader import Loader
from batchwire._trainers.batches import Evaluation, LoaderBatches
from batchwire._trainers.inputs import ModelInputs
from batchwire._trainers.layout import data_parallel, follow_layout, label_counting
from batchwire._trainers.losses import label_count, step_weights
from batchwire._trainers.probe import without_cache
from batchwire._trainers.progress import (
    STATE_FILE,
    _LoaderState,
    last_whole_checkpoint,
    rest_of_run,
    updates,
)
from batchwire_proto.errors import OptionError
from batchwire_proto.tokens import POSITIONS


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that also takes a `Loader` wherever that takes a dataset.

    The loader decides the batch size, the order and the collation, and shards by the Trainer's
    data-parallel rank. Its state is saved in every checkpoint, so `resume_from_checkpoint` goes on
    from the next row without reading the earlier ones. Evaluation counts each row once. Padding is
    masked, and the documents of a packed batch do not attend to each other: a model that cannot
    keep them apart is refused.
    """

    _checkpoint: str | None = None
    # Under `max_tokens`: the factors of this update's losses, and the evaluation under way.
    _weights: Iterator[float] = iter(())
    _evaluation: Evaluation | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, passes over a checkpoint that a kill cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir) or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader: object = self.train_dataset
        self.remove_callback(_LoaderState)
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        self._refuse_collator()
        if self.args.auto_find_batch_size:
            raise OptionError(
                "auto_find_batch_size cannot change a Loader's batch size. Turn it off, and make "
                "the Loader and the Trainer inside batchwire.find_executable_batch_size."
            )
        follow_layout(loader, self, training=True)
        # The loader goes straight to its position, so the Trainer must skip nothing itself.
        self.args.ignore_data_skip = True
        # First, so that other callbacks see the corrected `state.epoch`.
        self.callback_handler.callbacks.insert(0, _LoaderState())
        return LoaderBatches(loader, self._adapted)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset
        if eval_dataset is not None:
            chosen = chosen[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if not isinstance(chosen, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(chosen)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        self._refuse_collator()
        if test_dataset.batch_sampler is not None:
            raise OptionError("The Trainer evaluates by batch_size. Leave out batch_sampler.")
        if test_dataset._sampler and test_dataset is self.train_dataset:
            raise OptionError(
                "Evaluating would move the sampler that is training. Make another Loader for it."
            )
        # It may be the loader that is training, which must not move.
        loader = copy.copy(test_dataset)
        follow_layout(loader, self, training=False)
        return Evaluation(loader, self)

    def get_total_train_batch_size(self, args: Any) -> int:
        loader: object = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_total_train_batch_size(args)
        loader._layout = data_parallel(self)
        rows = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        rows *= loader._resolved_ranks()[1]
        if loader.max_tokens:
            rows = len(loader.dataset) // max(1, len(loader))
        return rows * int(args.gradient_accumulation_steps)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        """Puts the loader at the checkpoint's position, and counts epochs and steps from there.

        The Trainer takes all epochs to be equally long. They are not, if the data has grown, if the
        global batch has changed, or for a mixture under `max_tokens`.
        """
        counted = functools.partial(
            cast(Any, super()).set_initial_training_values, args, dataloader
        )
        if not isinstance(dataloader, LoaderBatches):
            return counted(*more)
        loader, state = dataloader.loader, transformers.TrainerState()
        if self._checkpoint and (file := Path(self._checkpoint, STATE_FILE)).is_file():
            state = transformers.TrainerState.load_from_json(str(file))
        _LoaderState.restore(loader, args, state)
        epochs, per_epoch, *others, steps = values = counted(*more)
        if loader._sampler or not (state.global_step or loader.max_tokens or loader._aim):
            return values
        epochs, steps = rest_of_run(loader, args, state.global_step)
        return (state.global_step // per_epoch + epochs, per_epoch, *others, steps)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Also works out the batches' weights, if the model will not be told of their labels."""
        batches, labels = cast(Any, super()).get_batch_samples(*args, **kwargs)
        loader: object = self.train_dataset
        is_ours = isinstance(loader, Loader) and labels is None
        self._weights = iter(self._loss_weights(cast(Loader, loader), batches) if is_ours else ())
        return batches, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        measure: Any = self.compute_metrics
        hooks: dict[str, Any] = {"gather_function": dataloader.gather, "_evaluation": dataloader}
        if measure is not None and self.args.batch_eval_metrics:
            # The Trainer asks Accelerate whether this is the last batch, and it does not know.
            hooks["compute_metrics"] = lambda prediction, compute_result: measure(
                prediction, compute_result=dataloader.at_last_step
            )
        settings = {
            # A batch's loss is repeated this often. `gather` then makes one of it for each row.
            "per_device_eval_batch_size": 1,
            # It would count the tokens of repeated rows into the other ranks' losses.
            "average_tokens_across_devices": False,
        }
        with (
            replaced(self.args, settings),
            replaced(self, hooks | label_counting(self)),
            dataloader.loader,
        ):
            output = super().evaluation_loop(cast(Any, dataloader), *args, **kwargs)
        if dataloader.loss and (loss := dataloader.loss.result()) is not None and output.metrics:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = loss
        return output

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weight, loss = next(self._weights, 1), cast(Any, self.compute_loss)
        hooks = {"compute_loss": lambda *given, **named: loss(*given, **named) * weight}
        with self._cache_setting(inputs), replaced(self, hooks if weight != 1 else {}):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = self._evaluation
        is_counted = evaluation and evaluation.loss and not evaluation.loader.repeated
        labels = self._loss_terms(inputs) if is_counted else None
        with self._cache_setting(inputs):
            result = super().prediction_step(model, inputs, *args, **kwargs)
        if evaluation and evaluation.loss:
            evaluation.loss.add(result[0], labels)
        return result

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        return cast(Any, super())._inner_training_loop(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Gives each epoch its true length, from transformers 5.3 on. See `LoaderBatches`."""
        batches = kwargs.get("train_dataloader")
        if isinstance(batches, LoaderBatches) and "steps_in_epoch" in kwargs:
            with contextlib.suppress(NoLengthError):
                kwargs["steps_in_epoch"] = steps = batches.loader._next_count()
                kwargs["num_update_steps_per_epoch"] = updates(steps, self.args)
        return cast(Any, super())._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Collects the loader's state from every process, if a sampler makes those differ."""
        loader: object = self.train_dataset
        if isinstance(loader, Loader) and loader._sampler:
            each = gather_object([loader.state_dict()])
            saved = {"loader": each[0], "processes": each}
            cast(Any, self.state).stateful_callbacks[_LoaderState.__name__] = saved
        return cast(Any, super())._save_checkpoint(*args, **kwargs)

    def _cache_setting(self, inputs: Any) -> contextlib.AbstractContextManager[None]:
        has_positions = isinstance(inputs, Mapping) and POSITIONS in inputs
        return without_cache(self.model) if has_positions else contextlib.nullcontext()

    def _adapted(self, batch: Any) -> Any:
        """A loader's batch, as `compute_loss` takes it."""
        return self._model_inputs(batch)

    def _loss_weights(self, loader: Loader, batches: list[Any]) -> list[float]:
        """The factors for the losses of one update's batches, if they need any."""
        return step_weights(self, batches) if loader.max_tokens else []

    def _loss_terms(self, batch: Any) -> int | None:
        """How many terms a batch's loss is the mean of, if that is known."""
        return label_count(self, batch)

    @functools.cached_property
    def _model_inputs(self) -> ModelInputs:
        return ModelInputs(self)

    def _is_default(self, collator: object) -> bool:
        """Whether this is a collator that the Trainer picks when it is given none."""
        is_padding = type(collator) is transformers.DataCollatorWithPadding
        return is_padding or collator is transformers.default_data_collator

    def _refuse_collator(self) -> None:
        if not self._is_default(self.data_collator):
            raise OptionError(
                "data_collator would never be called, because a Loader makes its own batches. "
                "Leave it out, and give the Loader a collate_fn."
            )


@contextlib.contextmanager
def replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
