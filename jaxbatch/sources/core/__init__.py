"""What all sources share: the base class, the description, and ways to examine rows."""
