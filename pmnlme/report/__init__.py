"""Tables, predictions, plots and storage."""
