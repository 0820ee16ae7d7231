"""The names and values that language models expect of a batch."""

TOKENS, LABELS, POSITIONS = "input_ids", "labels", "position_ids"
# The label of a token that is not learned.
IGNORED = -100
