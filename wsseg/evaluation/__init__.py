"""Calibrating and scoring a model, the report, and what to label next.

scoring -> tally -> scores -> summary, report        (finished_run adds calibration to the first step)
survey -> ranking -> suggestions
"""
