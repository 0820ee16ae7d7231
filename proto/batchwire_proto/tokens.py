"""The names and values that language models expect of a batch."""

TOKENS, LABELS, POSITIONS = "input_ids", "labels", "position_ids"
ATTENTION_MASK = "attention_mask"
# Where the documents of a batch begin and end, and the longest one's length: for queries, and keys.
BOUNDS, LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
# The label of a token that is not learned.
IGNORED = -100
