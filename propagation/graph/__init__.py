"""A training step as one graph, and the choice of a strategy for every op in it."""
