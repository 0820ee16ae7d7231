"""The names and values that language models expect of a batch."""

import functools
import re

TOKENS, LABELS, POSITIONS = "input_ids", "labels", "position_ids"
# The two sides of a preference pair, and their columns.
SIDES = "chosen", "rejected"
PAIR_TOKENS, PAIR_LABELS = (tuple(f"{side}_{key}" for side in SIDES) for key in (TOKENS, LABELS))
ATTENTION_MASK = "attention_mask"
# Where the documents of a batch begin and end, and the longest one's length: for queries, and keys.
BOUNDS, LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
# The label of a token that is not learned.
IGNORED = -100

_WORDS = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LABELS = re.compile(r"\blabels?\b")
# After the word for labels, these name something about them, as in `labels_mask`.
_ABOUT_LABELS = re.compile(r"\b(mask|weight|len|length|count|offset|position|span|score|size)s?\b")


# A batch whose columns were changed by a `collate_fn` is planned anew each time.
@functools.lru_cache(1024)
def means_labels(path: tuple[str, ...]) -> bool:
    """Whether a key is named as labels are: `chosen_labels`, `label_ids` or `labels.input_ids`."""
    named = path[-2:] if path[-1] in (TOKENS, "ids") else path[-1:]
    _, *after = _LABELS.split(" ".join(_WORDS.findall(" ".join(named))).lower())
    return bool(after) and not _ABOUT_LABELS.search(after[-1])
