"""How `split` and `split_by` stand in a `Selection`."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError

# The `split_by` that means a row's number, even where a column has this name.
ROW_ID = "row_id"


def column(selection: pb.Selection) -> str | None:
    """The column that a selection is split by, or None if rows are placed by their numbers."""
    return None if selection.split_by in ("", ROW_ID) else selection.split_by


def message(split: tuple[float, float] | None, split_by: str | None) -> pb.Split | None:
    """The `split` to send. The whole range is left out, unless a column must be checked."""
    if split is None:
        if split_by:
            raise OptionError(needs_split(split_by))
        return None
    if split == (0, 1) and split_by in (None, "", ROW_ID):
        return None
    return pb.Split(start=split[0] + 0.0, stop=split[1])


def needs_split(split_by: str) -> str:
    return f"split_by={split_by!r} needs a split. Give one, such as 0 to 0.9, or leave both out."


def is_by_number(selection: pb.Selection) -> bool:
    """Whether a split follows the rows' numbers, without the user having said so."""
    return selection.HasField("split") and not selection.split_by


def renumbered(name: str, cause: str) -> str:
    """The refusal of a split that `is_by_number`, once `cause` has given rows other numbers."""
    return (
        f"The rows of {name!r} may have been renumbered: {cause}. `split` goes by their numbers, "
        "so held-out rows could become training rows. Put the files back as they were, with any "
        'new ones named to come last. Or give split_by="column" to split by a value, or '
        'split_by="row_id" to take the numbers as they are now.'
    )
