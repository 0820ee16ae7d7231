"""The loader, conversion and the device path."""
