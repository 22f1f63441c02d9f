"""Random changes to pictures and spectrograms, as pure functions of each row's key."""
