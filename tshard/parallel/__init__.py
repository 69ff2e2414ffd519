"""Ways to parallelise a model, one file for each."""
