"""A fit in words: its derivation, its progress, its summary, and why it stopped."""
