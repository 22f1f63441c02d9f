"""Opens each kind of data without stopping at a bad file."""
