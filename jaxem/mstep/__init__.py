"""From expected statistics to new parameters."""
