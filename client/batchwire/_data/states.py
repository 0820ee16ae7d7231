"""Reading the parts of a saved state, and comparing where it is from with a loader's own data.

A checkpoint may hold anything, such as arrays, tensors or an integer of 5,000 digits. Comparing,
converting or printing those can raise any error.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchwire._core.checks import shown
from batchwire_proto import code_identity
from batchwire_proto.errors import BatchwireError, OptionError

# The identity of users' code follows the fingerprint, after this mark. It has no key of its own,
# since `torch.distributed.checkpoint` would then look for that key in the states that lack it.
_CODE_MARK = "@"


class Change(NamedTuple):
    """How a state differs from the loader that is to take it, and what can be done about it."""

    difference: str
    remedy: str

    def refusal(self) -> BatchwireError:
        return BatchwireError(
            f"{self.difference}. {self.remedy} with load_state_dict(state, strict=False)."
        )


def with_code(fingerprint: str, code: str) -> str:
    return f"{fingerprint}{_CODE_MARK}{code}" if code else fingerprint


def edit_of(saved: Mapping[str, Any], ours: Mapping[str, Any], what: str) -> Change | None:
    """How users' code has changed since a state of the same fingerprint was saved."""
    codes = (_parted(each, ours, what)[1] for each in (saved, ours))
    if difference := code_identity.difference(*codes):
        return Change(
            f"{what} is from before the dataset was edited: {difference}",
            "Serve it as it was. If each row is still the one that it was, keep the position",
        )
    return None


def change_of(saved: Mapping[str, Any], ours: Mapping[str, Any], what: str) -> Change | None:
    """The first difference in the fingerprint or the selection. Raises if either is malformed."""
    theirs, selection = selection_of(saved, what), ours["selection"]
    # A token budget brings keys of grouping with it, so it is named first.
    names = sorted({*theirs, *selection}, key=lambda key: (key != "max_tokens", key))
    keys = [key for key in names if differs(theirs, selection, key)]
    for key in keys:
        if not isinstance(theirs.get(key), int | str | None):
            raise OptionError(
                f"{what} has {key}={shown(theirs[key])} in its selection, which holds only text, "
                "integers and flags. Pass what state_dict() returned, unchanged."
            )
    fingerprint, own = (_parted(each, ours, what)[0] for each in (saved, ours))
    if fingerprint != own:
        if_grown = "give the server the --cache-dir that it had then"
        # The fingerprint of an earlier release names no snapshot, so no cache has a record of it.
        if "-" in own and "-" not in fingerprint:
            if_grown = (
                "note that the state is of an earlier release: serve the old files, load the state "
                "and save it again, and then add the new files with the same --cache-dir"
            )
        return Change(
            f"{what} is from other data: its fingerprint is {fingerprint}, and "
            f"this dataset's is {own}",
            f"Serve the same data with the same settings. If it has only gained files, {if_grown}. "
            "Or check that the classes are the same, and go on regardless",
        )
    for key in keys:
        return Change(
            f"{what} is from another selection: it has {key}={shown(theirs.get(key))}, and "
            f"this loader has {key}={selection.get(key)!r}",
            "Make them the same, or go on regardless",
        )
    return None


def _parted(saved: Mapping[str, Any], ours: Mapping[str, Any], what: str) -> tuple[str, str]:
    """Splits a state's `fingerprint` into data and code. If it equals ours, any type will do."""
    text = saved.get("fingerprint") if differs(saved, ours, "fingerprint") else ours["fingerprint"]
    if not isinstance(text, str):
        raise malformed(f"{what} must have a string as its fingerprint", text)
    fingerprint, _, code = text.partition(_CODE_MARK)
    return fingerprint, code


def selection_of(saved: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    selection = saved.get("selection")
    if not isinstance(selection, Mapping) or not all(isinstance(key, str) for key in selection):
        raise malformed(f"{what} must have a dict with string keys as its selection", selection)
    return selection


def differs(saved: Mapping[str, Any], ours: Mapping[str, Any], key: str) -> bool:
    with contextlib.suppress(Exception):
        return not bool(saved.get(key) == ours.get(key))
    return True


def require(state: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if key not in state:
            raise OptionError(f"The state has no {key!r}. Pass all that state_dict() returned.")


def malformed(rule: str, value: Any) -> OptionError:
    return OptionError(f"{rule}, not {shown(value)}. Pass what state_dict() returned, unchanged.")
