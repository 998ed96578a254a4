"""Typed settings, one file for each group of keys. Nothing here imports torch."""
