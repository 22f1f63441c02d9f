"""Plans a mixture: a cursor in each source's endless series of shuffles."""
