"""The step methods that sample a generated model."""
