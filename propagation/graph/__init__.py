"""Automatic parallelism: a training step as one graph, and a strategy for every op in it.

tape, sharing, graph   turn a recorded step into pure nodes, with a reshard on each edge
completion             spreads a few annotations through the rules, with no search
repeats, menus, space  state the search: repeated layers share variables, each with its options
costs, memory          price the options, in seconds and in bytes
search, solver         solve that as an integer linear program, under a memory budget
eager, prediction      say what eager mode must be told, and what the step will cost
"""
