"""One module for each way to keep data: as a layout of a data set, as labels to learn from, or as both."""
