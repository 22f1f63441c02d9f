"""Speed and memory measurements. Run them with `python -m benchmarks`."""
