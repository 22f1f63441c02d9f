"""The four jobs on which loaders are compared. All data is synthetic, from a fixed seed."""
