"""Text and tables to token instances, and those to epoch shards. Nothing here uses JAX."""
