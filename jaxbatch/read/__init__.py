"""From planned steps to padded NumPy arrays, on worker threads or processes."""
