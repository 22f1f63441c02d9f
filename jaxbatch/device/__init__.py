"""From host arrays to a `Batch` on the devices."""
