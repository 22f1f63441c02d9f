"""Decodes and resamples recordings."""
