"""Decoding, cropping and resizing images. It needs the `images` extra; start at `decoder`."""
