"""The `Loader`, which drives `plan`, `read` and `device`, and its saved state."""
