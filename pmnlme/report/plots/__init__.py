"""Plots on arviz-plots; each returns its PlotCollection, whose ``data`` are the numbers drawn."""
