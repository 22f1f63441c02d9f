"""Bytes on disk. Nothing here uses JAX."""
