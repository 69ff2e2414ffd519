"""The path of one op: plan it from its operands' specs, move them, run it on the shards."""
