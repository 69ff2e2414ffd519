"""Ways past torch's dispatcher for the commonest ops. They use the engine's own plans."""
