"""What every part needs to run: compilation, progress, executors and checkpoints."""
