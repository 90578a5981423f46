"""Parameters, templates, residual models, priors and the model that joins them."""
