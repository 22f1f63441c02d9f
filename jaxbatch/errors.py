"""The error for bad data."""


class DataError(ValueError):
    """A file or a row cannot be used. The message names it, the cause and the remedy."""
