"""The population model, its priors and its Gaussian approximation."""
