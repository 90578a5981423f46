"""Observation models: how responses scatter around the curve."""
