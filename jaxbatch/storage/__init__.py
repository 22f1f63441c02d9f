"""From names to bytes: listings, local and remote ranges, the cache, and atomic writes."""
