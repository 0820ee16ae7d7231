"""Keeping a Trainer's checkpoints and step counts in line with its loader's position."""

import contextlib
import math
from pathlib import Path
from typing import Any

import transformers

from batchwire._loader.frameworks import NoLengthError
from batchwire._loader.loader import Loader
from batchwire_proto.errors import BatchwireError

# The Trainer writes this file of a checkpoint last.
STATE_FILE = "trainer_state.json"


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


def last_whole_checkpoint(folder: str | None) -> str | None:
    files = Path(folder or ".").glob(f"checkpoint-*/{STATE_FILE}")
    steps = {file.parent.name.partition("-")[2]: file for file in files if file.stat().st_size}
    last = max(filter(str.isdigit, steps), key=int, default=None)
    return last and str(steps[last].parent)


def rest_of_run(loader: Loader, args: Any, done: int) -> tuple[int, int]:
    """The epochs that a run still has to enter, and the step at which it ends."""
    first = loader._cursor.next_epoch()
    end = done + updates(loader._next_count(), args)
    if args.max_steps > 0:
        later = math.ceil(max(0, args.max_steps - end) / max(1, updates(len(loader), args)))
        # Later epochs may be shorter, and the run stops at `max_steps` in any case.
        later += (later + 1) * bool(later and loader.max_tokens)
        return (1 + later) * (args.max_steps > done), args.max_steps
    stop = math.ceil(args.num_train_epochs)
    end += sum(updates(loader._count(epoch), args) for epoch in range(first + 1, stop))
    if first < stop and stop != args.num_train_epochs:
        end -= int((stop - args.num_train_epochs) * updates(loader._count(stop - 1), args))
    return (stop - first, end) if first < stop and end > done else (0, done)


def updates(batches: int, args: Any) -> int:
    return math.ceil(batches / int(args.gradient_accumulation_steps))
