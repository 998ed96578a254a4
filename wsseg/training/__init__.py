"""The Lightning module and data module, and what makes them fast.

    datamodule -> order, loader -> cache -> preparer -> module -> graph

`run/` is the train command's folder, checkpoints, loggers and ranks.
"""
