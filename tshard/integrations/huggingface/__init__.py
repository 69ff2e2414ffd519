"""transformers, peft, TRL and accelerate, on a sharded model."""
