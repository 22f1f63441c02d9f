"""The pieces of `Table`. They need pyarrow, so they are imported when a table is made."""
