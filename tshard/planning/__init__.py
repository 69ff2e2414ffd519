"""Plans for whole models: capture, completion, search, the plan file and lowering.

making     the entry points, `make_plan` and `complete_plan`
capture    records one training step on fake tensors, as a graph
solving    has `propagation.graph` choose a strategy for each op, and sums that up as a `Plan`
applying   makes an eager model follow a plan
lowering   or runs the plan as a fixed `program` of local ops and reshards, with no dispatch
"""
