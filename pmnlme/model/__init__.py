"""A curve, an observation model and a population model, joined with data."""
