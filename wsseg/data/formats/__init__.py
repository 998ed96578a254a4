"""One reader for each layout of a data set, and for each labelling tool's export."""
