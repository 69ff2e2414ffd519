"""Getting a sharded model's values from files, and into them."""
