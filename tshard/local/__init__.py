"""What a rank runs on its shards. For most ops that is the op itself."""

from tshard.local import networks, random, shapes, statistics
from tshard.local.site import Deferred, function_for

__all__ = ["Deferred", "function_for", "networks", "random", "shapes", "statistics"]
