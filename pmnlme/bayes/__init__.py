"""PyMC models and the full posterior."""
