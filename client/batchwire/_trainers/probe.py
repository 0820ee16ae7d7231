"""Finding out whether a model of transformers keeps packed documents apart.

Nothing in a model declares it. It depends on the architecture, the attention implementation and the
version, and a model that does not gives no error. So it is measured: change the tokens of one
document, and see whether the outputs for the next one move.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from batchwire_proto.tokens import BOUNDS, LONGEST, POSITIONS, TOKENS

# The number of each token's document, which some recurrent layers take.
DOCUMENT_IDS = "seq_idx"
_LENGTH = 6


class Finding(NamedTuple):
    """What a probe found of one model. Each attribute says what went wrong, or is None.

    Attributes:
        untested: The model did not run on tokens and positions alone.
        one_row: The fault with a batch of one packed row.
        many_rows: The fault with a larger batch.
    """

    untested: str | None = None
    one_row: str | None = None
    many_rows: str | None = None


def configs(model: Any) -> list[Any]:
    """The configs of the transformers models within a module, from the outside in."""
    return [m.config for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]


@contextlib.contextmanager
def without_cache(model: Any) -> Iterator[None]:
    """Turns the key-value cache off, since with one transformers does not look for documents."""
    caching = [config for config in configs(model) if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def bounds(positions: torch.Tensor) -> dict[str, Any]:
    """The arguments of variable-length attention, over all rows end to end."""
    first = positions == 0
    first[:, 0] = True
    offsets = torch.cat([first.flatten(), first.new_ones(1)]).nonzero().flatten().int()
    return dict.fromkeys(BOUNDS, offsets) | dict.fromkeys(LONGEST, int(offsets.diff().max()))


def probe(model: Any, device: Any, keys: Collection[str], *, bound_many: bool) -> Finding:
    """Tests with six tiny batches whether a model mixes documents. Leaves no state changed.

    Args:
        model: The model as the Trainer calls it. If it is sharded, all ranks must probe together.
        device: The device for the model's inputs.
        keys: The keys of the real batches, some of which mark the documents too.
        bound_many: Whether to add `bounds` to batches of several rows.
    """

    def movement(rows: int, documents: int, bounded: bool) -> tuple[float, float]:
        """How far the outputs for the first and second document move, when the first changes."""
        size = configs(model)[0].get_text_config().vocab_size
        places = torch.arange(rows * documents * _LENGTH, device=device).view(rows, -1)
        inputs = {POSITIONS: places % _LENGTH}
        inputs |= bounds(inputs[POSITIONS]) if bounded else {}
        inputs |= {DOCUMENT_IDS: (places // _LENGTH).int()} if DOCUMENT_IDS in keys else {}
        # The first few ids tend to be special.
        tokens = places + 5, torch.where(places < _LENGTH, places + 4 * _LENGTH, places) + 5
        a, b = (_per_token(model(**inputs, **{TOKENS: t % size}), places.shape) for t in tokens)
        moved = (a - b).abs().nan_to_num(0).view(rows * documents, -1).mean(1)
        return float(moved[0]), float(moved[1])

    def fault(rows: int, bounded: bool, noise: float) -> str | None:
        try:
            own, next_one = movement(rows, 2, bounded)
        except Exception as error:
            return f"fails on a packed batch ({error!r})"
        leaks = next_one > 4 * noise + 1e-5 * own
        return "lets a document attend to the one before it" if leaks else None

    with _evaluating(model), without_cache(model):
        try:
            # Even separate rows move each other a little, in expert layers or when quantized.
            _, noise = movement(2, 1, False)
        except Exception as error:
            return Finding(untested=repr(error))
        bounded = BOUNDS[0] in keys
        return Finding(None, fault(1, bounded, noise), fault(2, bounded or bound_many, noise))


def _per_token(outputs: Any, shape: torch.Size) -> torch.Tensor:
    if isinstance(outputs, torch.Tensor):
        outputs = [outputs]
    for value in outputs.values() if isinstance(outputs, Mapping) else outputs:
        if isinstance(value, torch.Tensor) and value.shape[:2] == shape:
            return value.float().contiguous()
    raise ValueError("it has no output for each token")


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        # From the outside in, since `train` also sets all that lies below.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
