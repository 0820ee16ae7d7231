"""A settings file that names a key which no longer exists."""

import pytest

from batchwire import BatchwireError
from batchwire_service.config.loading import load


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('[datasets.d]\npath = "x"\non_error = "skip"\nmajority_type = false', "majority_type"),
        ('[datasets.d]\npath = "x"\npack = { length = 4, carry = false }', "pack.carry"),
    ],
)
def test_a_removed_setting_names_the_step(tmp_path, text, key):
    (tmp_path / "b.toml").write_text(text)
    with pytest.raises(BatchwireError, match=rf"'{key}'.*b\.toml has been removed\. Delete it"):
        load([], tmp_path / "b.toml", {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('on_error = "skip"\nmajority_type = true', 'on_error = "skip"'),
        ("majority_type = false", ""),
        ("pack = { length = 4, carry = true }", "pack = { length = 4 }"),
    ],
)
def test_a_removed_setting_that_changed_no_row_is_ignored(tmp_path, old, new):
    def datasets(lines):
        (tmp_path / "b.toml").write_text(f'[datasets.d]\npath = "x"\n{lines}')
        return load([], tmp_path / "b.toml", {})[1]

    assert datasets(old) == datasets(new)
