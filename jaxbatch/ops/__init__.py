"""Pure JAX functions on fixed shapes. Nothing here does IO."""
