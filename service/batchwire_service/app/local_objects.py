"""A module whose attributes are the pickles beside it. `local` copies it next to those it writes.

So a source or a function that was defined in a notebook has a name that any worker can import.
"""

import pickle
from pathlib import Path


def __getattr__(name: str) -> object:
    path = Path(__file__).with_name(f"{name}.pickle")
    if not path.exists():
        raise AttributeError(name)
    with path.open("rb") as file:
        globals()[name] = pickle.load(file)
    return globals()[name]
