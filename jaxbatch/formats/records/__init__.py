"""Archives with a record for each row."""
