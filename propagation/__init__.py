"""Layouts, rules, strategies, costs and transfer plans. Needs no process group."""
