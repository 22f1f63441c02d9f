"""From a step to its rows, keys and shape. Nothing here reads any data."""
