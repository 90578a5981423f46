"""The generated PyMC model."""
