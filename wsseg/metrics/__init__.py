"""Scores from 0 to 100, and their intervals.

Each is computed from integer counts. Those of images, and of ranks, add up exactly, so a score does not
depend on how the work was shared.
"""
