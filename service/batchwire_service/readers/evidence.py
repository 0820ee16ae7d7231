"""What a shard decided from its own files, where one server would have looked at all files.

A shard cannot wait for the others, so it goes by what it has and notes that here. Once all
manifests are together, `check` refuses the dataset if one server might have read it otherwise.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from batchwire_service.core.errors import DataError


class Evidence(BaseModel):
    """One shard's findings, by subject. A subject is a phrase such as "the unit of column 't'".

    Attributes:
        shown: The values that this shard's files show.
        assumed: The value that the shard used, and the remedy if another shard shows another.
        sought: The error to raise if no shard shows a value.
        is_blank: The shard's files have no rows, so they do not decide the columns.
    """

    shown: dict[str, list[str]] = {}
    assumed: dict[str, tuple[str, str]] = {}
    sought: dict[str, str] = {}
    is_blank: bool = False

    def show(self, subject: str, value: str = "") -> None:
        if value not in self.shown.setdefault(subject, []):
            self.shown[subject].append(value)

    def agree(self, subject: str, value: str, remedy: str) -> None:
        """Records a value that every other shard must share, if it has one for the subject."""
        self.show(subject, value)
        self.assumed[subject] = value, remedy


def check(shards: Sequence[Evidence]) -> None:
    """Raises if one shard assumed what another contradicts, or sought what none has."""
    heard = with_a_say(shards)
    shown: dict[str, dict[str, int]] = {}
    for number in heard:
        for subject, values in shards[number].shown.items():
            for value in values:
                shown.setdefault(subject, {}).setdefault(value, number)
    for number in heard:
        own = shards[number]
        for subject in sorted(own.sought.keys() - shown.keys()):
            raise DataError(own.sought[subject])
        for subject, (ours, remedy) in own.assumed.items():
            for theirs, other in shown.get(subject, {}).items():
                if theirs != ours and theirs not in own.shown.get(subject, ()):
                    raise DataError(
                        f"The shards differ in {subject}: {ours} in shard {number}/{len(shards)}, "
                        f"but {theirs} in shard {other}/{len(shards)}. {remedy}."
                    )


def with_a_say(shards: Sequence[Evidence]) -> list[int]:
    """The numbers of the shards whose files decide the columns."""
    numbers = list(range(len(shards)))
    return [number for number in numbers if not shards[number].is_blank] or numbers
