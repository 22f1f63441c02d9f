"""The errors for bad data."""


class DataError(ValueError):
    """A file or a row cannot be used. The message names it, the cause and the remedy."""


class SourceError(DataError):
    """A fault in all of a source's rows at once, which is therefore never masked."""
