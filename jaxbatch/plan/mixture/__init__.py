"""Plans a mixture: a cursor in each source's endless series of shuffles.

Saved states resume to the batches that this code gives, so the order that it and its constants
decide is part of their format. Another order needs another version.
"""
