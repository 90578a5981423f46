"""Tables, predictions and plots."""
