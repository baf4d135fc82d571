"""Checks that fit many times: choosing a model, the bootstrap, and the likelihood ratio test."""
