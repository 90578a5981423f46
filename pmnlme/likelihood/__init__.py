"""The marginal likelihood, its maximum, its curvature and the criteria built on it."""
