"""Dataset repositories on the Hugging Face Hub. Only `client` and `card` need the `hub` extra."""
