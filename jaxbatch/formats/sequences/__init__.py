"""Folders with a file of features, and one of labels, for each sequence."""
