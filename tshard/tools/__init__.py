"""Tools to try, test and inspect sharded programs."""
