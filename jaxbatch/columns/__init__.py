"""Columns turn row numbers into arrays, whether the rows lie in memory, in files or in blocks."""
