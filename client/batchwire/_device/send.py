"""Moving a nested structure to a device, on the caller's own stream."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from batchwire._core import checks
from batchwire._core.structure import map_leaves
from batchwire._device.placement import automatic, parse
from batchwire_proto.errors import BatchwireError

T = TypeVar("T")


def send_to_device(
    data: T, device: Any, non_blocking: bool = False, skip_keys: str | Sequence[str] | None = None
) -> T:
    """A copy of `data` with its tensors on `device`.

    Dicts, lists, tuples, named tuples and dataclasses keep their types. An object with a `to`
    method moves itself. Anything else, such as None, passes through.

    Args:
        data: A tensor, or any nesting of the above.
        device: A torch device, or "auto" for the one that a `Loader` would choose.
        non_blocking: Queue the copies and return. Until they are done, keep pinned sources alive
            and unwritten, and do not read results on the host.
        skip_keys: A key or field name, or a list of them, to leave as it is at any depth.
    """
    skipped = () if skip_keys is None else checks.names("skip_keys", skip_keys)
    auto = isinstance(device, str) and device == "auto"
    target = (automatic() or parse("cpu")) if auto else parse(device)
    moved: T = send(data, target, checks.flag("non_blocking", non_blocking), skipped)
    return moved


def send(data: Any, device: Any, non_blocking: bool, skip_keys: Collection[str]) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, type) or not callable(getattr(leaf, "to", None)):
            return leaf
        if device.type == "mps" and str(getattr(leaf, "dtype", "")) == "torch.float64":
            raise BatchwireError("MPS has no float64. Use Tensors(dtypes={KEY: 'float32'}).")
        if non_blocking:
            try:
                return leaf.to(device, non_blocking=True)
            except TypeError as error:
                if "non_blocking" not in str(error):
                    raise
        return leaf.to(device)

    return map_leaves(move, data, skip_keys)
