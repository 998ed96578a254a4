"""One reader for each labelling tool's files, whether they are a data set or labels to learn from."""
