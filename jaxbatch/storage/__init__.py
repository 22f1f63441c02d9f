"""From names to bytes: listings, ranges of files, and atomic writes."""
