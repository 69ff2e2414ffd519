"""Plans for whole models: capture, completion, search, the plan file and lowering."""
