"""A settings file that names a key which no longer exists."""

import pytest

from batchwire import BatchwireError
from batchwire_service.config.loading import load


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("majority_type = false", "majority_type"),
        ('[datasets.d]\npath = "x"\nmajority_type = false', "majority_type"),
        ('[datasets.d]\npath = "x"\npack = { length = 4, carry = false }', "pack.carry"),
    ],
)
def test_a_removed_setting_names_the_step(tmp_path, text, key):
    (tmp_path / "b.toml").write_text(text)
    with pytest.raises(BatchwireError, match=rf"'{key}'.*b\.toml has been removed\. Delete it"):
        load([], tmp_path / "b.toml", {})
