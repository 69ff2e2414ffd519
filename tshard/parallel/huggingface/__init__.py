"""What `shard_module` knows of transformers' and peft's models: plans, caches and adapters."""
