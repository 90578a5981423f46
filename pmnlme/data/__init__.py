"""Tables, covariate designs, dose records and genotype files."""
