"""One module for each way in which users keep their data: as a data set, as labels to learn from, or both.

`folder` picks the layout of `data=folder`, and `exports` the tool that wrote a file of labels.
"""
