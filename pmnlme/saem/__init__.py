"""Stochastic approximation EM, for maximum likelihood and MAP alike."""
