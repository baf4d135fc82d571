"""The loop around a pass: acceleration, stopping, and the search over starts."""
