"""The device path on real hardware, in `unittest`, which needs no install."""
