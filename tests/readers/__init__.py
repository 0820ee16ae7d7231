"""Each file format, and folders of them."""
