"""From log factors to the likelihood and posteriors, by exact elimination."""
