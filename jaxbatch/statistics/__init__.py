"""Statistics of whole data sets."""
