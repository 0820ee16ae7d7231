"""Retrying with smaller batches when memory runs out."""

import contextlib
import functools
import gc
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from batchwire._core import checks
from batchwire_proto.errors import BatchwireError, OptionError

log = logging.getLogger("batchwire")

# Only torch's own allocator raises its OutOfMemoryError. Drivers, cuDNN, cuBLAS, Triton and the
# CPU's allocator raise a plain RuntimeError, which only its text tells from any other.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?(device_|host_)?memory|alloc(ation)?_?failed|std::bad_alloc"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory",
    re.IGNORECASE,
)


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[int], int] | None = None,
) -> Callable[..., Any]:
    """Decorate a function so that it is called again, with a smaller batch, if memory runs out.

    Args:
        function: Gets the size as its parameter named `batch_size`, or else as its first. Callers
            leave that argument out.
        starting_batch_size: The size that each call tries first.
        reduce_batch_size_fn: Gives the next size from the one that failed. The default multiplies
            by 0.9 and rounds down.
    """
    start = checks.integer("starting_batch_size", starting_batch_size, 1)
    for name, given in (("function", function), ("reduce_batch_size_fn", reduce_batch_size_fn)):
        if given is not None and not callable(given):
            raise OptionError(f"{name} must be a function, not {given!r}.")
    reduce = reduce_batch_size_fn or (lambda size: size * 9 // 10)
    if function is None:
        return lambda function: find_executable_batch_size(function, start, reduce)

    @functools.wraps(function)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        size = start
        while True:
            positional, named = _with_size(function, size, args, kwargs)
            try:
                return function(*positional, **named)
            except Exception as error:
                if not _is_out_of_memory(error):
                    raise
                # The frames of the failed try hold its tensors.
                traceback.clear_frames(error.__traceback__)
                failed, size = size, _reduced(size, reduce, error)
            log.warning("Out of memory at batch size %d. Trying %d.", failed, size)
            _free_caches()

    return retrying


def _with_size(
    function: Callable[..., Any], size: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    index = names.index("batch_size") if "batch_size" in names else 0
    try:
        if "batch_size" in kwargs:
            raise TypeError("batch_size was given")
        if index > len(args) or (
            names and signature.parameters[names[index]].kind is inspect.Parameter.KEYWORD_ONLY
        ):
            kwargs = {**kwargs, names[index]: size}
        else:
            args = (*args[:index], size, *args[index:])
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise OptionError(
            f"Cannot call {getattr(function, '__name__', function)}{signature}: {error}. "
            "find_executable_batch_size passes it the batch size, so leave that out."
        ) from None
    return args, kwargs


def _is_out_of_memory(error: Exception) -> bool:
    kinds = MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, kinds):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def _reduced(size: int, reduce: Callable[[int], int], cause: Exception) -> int:
    smaller = checks.integer("The result of reduce_batch_size_fn", reduce(size), -(2**63))
    if smaller >= size:
        raise OptionError(
            f"reduce_batch_size_fn({size}) gave {smaller}. It must give a smaller batch size."
        ) from cause
    if smaller < 1:
        raise BatchwireError(
            f"Out of memory at batch size {size}, and the next would be zero. No batch size fits: "
            "use a smaller model, shorter rows or a larger device."
        ) from cause
    return smaller


def _free_caches() -> None:
    gc.collect()
    torch: Any = sys.modules.get("torch")
    for name in ("cuda", "xpu", "mps"):
        # A backend that is absent has nothing to free, and may say so by raising.
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(torch, name).empty_cache()
