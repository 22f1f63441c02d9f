"""The position, saved state and statistics, in front of `plan`, `read` and `device`."""
