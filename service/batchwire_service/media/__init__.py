"""Decoding the media that rows hold."""
