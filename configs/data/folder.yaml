# Your own images: with a table of tags, in one folder for each class, or as a labelling tool exports them.
name: folder
