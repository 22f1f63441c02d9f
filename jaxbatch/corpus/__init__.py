"""Text and tables to masked-LM shards or flat token files. Nothing here uses JAX."""
