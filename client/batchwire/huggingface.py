"""The Hugging Face `Trainer`, fed by loaders. `import batchwire` does not import this module."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from batchwire._loader.frameworks import NoLengthError
from batchwire._loader.loader import Loader
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.tokens import BOUNDS, POSITIONS

try:
    import torch
    import transformers
    from accelerate.utils import find_batch_size, gather_object, recursively_apply

    from batchwire._loader.trainer_inputs import ModelInputs
    from batchwire._loader.trainer_layout import data_parallel, follow_layout, label_counting
    from batchwire._loader.trainer_losses import MeanLoss, label_count, step_weights
    from batchwire._loader.trainer_probe import without_cache
except ImportError as error:
    raise BatchwireError(
        "batchwire.huggingface needs transformers, with torch and accelerate. "
        "Install them with `pip install 'transformers[torch]'`."
    ) from error

__all__ = ["Trainer"]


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
    _evaluation: "_Evaluation | None" = None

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
        return _Batches(loader, self._model_inputs)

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
        return _Evaluation(loader, self)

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
        if not isinstance(dataloader, _Batches):
            return counted(*more)
        loader, state = dataloader.loader, transformers.TrainerState()
        if self._checkpoint and (file := Path(self._checkpoint, "trainer_state.json")).is_file():
            state = transformers.TrainerState.load_from_json(str(file))
        _LoaderState.restore(loader, args, state)
        epochs, per_epoch, *others, steps = values = counted(*more)
        if loader._sampler or not (state.global_step or loader.max_tokens or loader._aim):
            return values
        epochs, steps = _rest_of_run(loader, args, state.global_step)
        return (state.global_step // per_epoch + epochs, per_epoch, *others, steps)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Also works out the batches' weights, if the model will not be told of their labels."""
        batches, labels = cast(Any, super()).get_batch_samples(*args, **kwargs)
        is_budgeted = isinstance(self.train_dataset, Loader) and self.train_dataset.max_tokens
        self._weights = iter(step_weights(self, batches) if is_budgeted and labels is None else ())
        return batches, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        measure: Any = self.compute_metrics
        hooks: dict[str, Any] = {"gather_function": dataloader.gather, "_evaluation": dataloader}
        if measure is not None and self.args.batch_eval_metrics:
            # The Trainer asks Accelerate whether this is the last batch, and it does not know.
            hooks["compute_metrics"] = lambda prediction, compute_result: measure(
                prediction, compute_result=dataloader.at_last_step
            )
        settings = {
            # A batch's loss is repeated this often, and `gather` keeps one for each row.
            "per_device_eval_batch_size": dataloader.loader.batch_size or 1,
            # It would count the tokens of repeated rows into the other ranks' losses.
            "average_tokens_across_devices": False,
        }
        with (
            _replaced(self.args, settings),
            _replaced(self, hooks | label_counting(self)),
            dataloader.loader,
        ):
            output = super().evaluation_loop(cast(Any, dataloader), *args, **kwargs)
        if dataloader.loss and (loss := dataloader.loss.result()) is not None and output.metrics:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = loss
        return output

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weight, loss = next(self._weights, 1), cast(Any, self.compute_loss)
        hooks = {"compute_loss": lambda *given, **named: loss(*given, **named) * weight}
        with self._cache_setting(inputs), _replaced(self, hooks if weight != 1 else {}):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = self._evaluation
        is_counted = evaluation and evaluation.loss and not evaluation.loader.repeated
        labels = label_count(self, inputs) if is_counted else None
        with self._cache_setting(inputs):
            result = super().prediction_step(model, inputs, *args, **kwargs)
        if evaluation and evaluation.loss:
            evaluation.loss.add(result[0], labels)
        return result

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        return cast(Any, super())._inner_training_loop(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Gives each epoch its true length, from transformers 5.3 on. See `_Batches`."""
        batches = kwargs.get("train_dataloader")
        if isinstance(batches, _Batches) and "steps_in_epoch" in kwargs:
            with contextlib.suppress(NoLengthError):
                kwargs["steps_in_epoch"] = steps = batches.loader._next_count()
                kwargs["num_update_steps_per_epoch"] = _updates(steps, self.args)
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

    @functools.cached_property
    def _model_inputs(self) -> ModelInputs:
        return ModelInputs(self)

    def _refuse_collator(self) -> None:
        collator: object = self.data_collator
        # These two are what the Trainer picks when it is given none.
        if collator is not transformers.default_data_collator and (
            type(collator) is not transformers.DataCollatorWithPadding
        ):
            raise OptionError(
                "data_collator would never be called, because a Loader makes its own batches. "
                "Leave it out, and give the Loader a collate_fn."
            )


class _Batches:
    """A loader without its `set_epoch`.

    The Trainer derives the epoch from its step count, which is wrong once the global batch has
    changed. The loader's own count never loses or repeats a row.

    Older Trainers update the weights after a short last accumulation only once they have counted
    an epoch's length in batches. They count a resumed epoch from zero, so they must be told how
    many are left, or those gradients go into the next epoch or are dropped.

    Attributes:
        left: The length, at the moment when a Trainer before 5.3 asks for that of its first epoch.
    """

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any]) -> None:
        self.loader = loader
        self._prepare = prepare
        self.dataset = loader.dataset
        self.left: int | None = None

    def __len__(self) -> int:
        return len(self.loader) if self.left is None else self.left

    def __iter__(self) -> Iterator[Any]:
        return map(self._prepare, self.loader)


class _Evaluation(_Batches):
    """One pass over epoch 0.

    Attributes:
        loss: Under `max_tokens`, takes the place of the Trainer's mean over rows.
    """

    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        super().__init__(loader, trainer._model_inputs)
        self.at_last_step = False
        self.loss = MeanLoss(trainer) if loader.max_tokens else None
        self._accelerator = trainer.accelerator
        # This process's rows in this step, and whether they are flattened into one sequence.
        self._rows, self._flattened = 0, False
        self._shares: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0, step=0)
        last = len(self)
        for step, batch in enumerate(super().__iter__(), 1):
            self._flattened = isinstance(batch, Mapping) and BOUNDS[0] in batch
            rows = self.loader._turn.rows if self._flattened else find_batch_size(_tensors(batch))
            self._rows = 0 if self.loader.repeated else rows
            self._shares = self._share_out(self._rows)
            self.at_last_step = step == last
            yield batch

    def gather(self, data: Any) -> Any:
        """All ranks' rows of this step, in order. Accelerate's own needs batches of one size."""

        def join(tensor: torch.Tensor) -> torch.Tensor:
            shares = self._share_out(self._entries(tensor)) if self._flattened else self._shares
            width = max(rows for _, rows in shares)
            tensor = tensor.expand(width) if tensor.shape in ((), (1,)) else tensor[:width]
            padding = tensor.new_zeros((width - len(tensor), *tensor.shape[1:]))
            parts = self._accelerator.gather(torch.cat([tensor, padding])).split(width)
            return torch.cat([parts[process][:rows] for process, rows in shares])

        return recursively_apply(join, data)

    def _entries(self, tensor: torch.Tensor) -> int:
        """The entries of a flattened batch's output: a loss for each row, or one sequence."""
        is_loss = tensor.shape in ((), (self.loader.batch_size or 1,))
        return self._rows if is_loss or not self._rows else len(tensor)

    def _share_out(self, count: int) -> list[tuple[int, int]]:
        """For each of the loader's ranks, the first process that has it, and its `count`."""
        rank = self.loader._resolved_ranks()[0]
        mine = torch.tensor([[rank, count]], device=self._accelerator.device)
        shares: dict[int, tuple[int, int]] = {}
        for process, (share, theirs) in enumerate(self._accelerator.gather(mine).tolist()):
            shares.setdefault(share, (process, theirs))
        return [shares[share] for share in sorted(shares)]


class _LoaderState(transformers.TrainerCallback):
    """Keeps the loader's state in `trainer_state.json`, beside the step that it belongs to.

    Checkpoints hold this class's name, so it must not change. It has no attributes, because
    `restore_callback_states_from_checkpoint` replaces it with a new instance.
    """

    @classmethod
    def restore(cls, loader: Loader, args: Any, state: Any) -> None:
        """Puts the loader where the Trainer's `state` has it, or at a step that the user named."""
        if (aim := loader._aim) and not aim.is_new:
            return
        if saved := state.stateful_callbacks.get(cls.__name__):
            each = saved.get("processes", [])
            is_own = len(each) == args.world_size
            loader.load_state_dict(each[args.process_index] if is_own else saved["loader"])
        elif state.global_step:
            raise BatchwireError(
                "This checkpoint has no loader state: it was not trained from a batchwire Loader. "
                "Load its weights with from_pretrained(), and train without resume_from_checkpoint."
            )
        else:
            loader.set_epoch(0, step=0)
        if aim:
            loader.set_epoch(aim.epoch, step=aim.step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"].loader
        if not hasattr(transformers.Trainer, "_run_epoch"):
            with contextlib.suppress(NoLengthError):
                kwargs["train_dataloader"].left = loader._next_count()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].left = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"].loader
        if not loader._sampler:
            state.stateful_callbacks[type(self).__name__] = {"loader": loader.state_dict()}
        # The Trainer counts a resumed epoch from zero.
        if not loader._sampler or loader._sampler.length is not None:
            state.epoch = loader.epoch + loader._cursor.position / loader._cursor.epoch_length


def _rest_of_run(loader: Loader, args: Any, done: int) -> tuple[int, int]:
    """The epochs that a run still has to enter, and the step at which it ends."""
    first = loader._cursor.next_epoch()
    end = done + _updates(loader._next_count(), args)
    if args.max_steps > 0:
        later = math.ceil(max(0, args.max_steps - end) / max(1, _updates(len(loader), args)))
        # Later epochs may be shorter, and the run stops at `max_steps` in any case.
        later += (later + 1) * bool(later and loader.max_tokens)
        return (1 + later) * (args.max_steps > done), args.max_steps
    stop = math.ceil(args.num_train_epochs)
    end += sum(_updates(loader._count(epoch), args) for epoch in range(first + 1, stop))
    if first < stop and stop != args.num_train_epochs:
        end -= int((stop - args.num_train_epochs) * _updates(loader._count(stop - 1), args))
    return (stop - first, end) if first < stop and end > done else (0, done)


def _updates(batches: int, args: Any) -> int:
    return math.ceil(batches / int(args.gradient_accumulation_steps))


def _tensors(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    recursively_apply(found.append, batch)
    return [tensor for tensor in found if tensor.dim()]


@contextlib.contextmanager
def _replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
