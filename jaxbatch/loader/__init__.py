"""The loader: a step becomes row numbers, then host arrays, then a `Batch` on the device."""
