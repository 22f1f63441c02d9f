"""What `Images` and `Audio` are made of."""
