"""Runs planned moves on this rank's shards: a pack, a collective, and an unpack or reduce.

There are two packers. `eager` launches the kernels; `traced` leaves plain ops for a compiler.
"""

from tshard.transfer.eager import Transfer, transfer_of

__all__ = ["Transfer", "transfer_of"]
