"""What knows nothing of EM: arrays, compiling, linear algebra, errors, and the thresholds."""
