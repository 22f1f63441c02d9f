"""Sources turn row numbers into compact NumPy arrays. Nothing here uses JAX."""
