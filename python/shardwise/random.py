"""Random numbers that depend on the seed and each element's index alone, never on the layout.

A seed is an int, an integer scalar tensor, or a tuple of them, such as `(step, layer)`.
"""

from shardwise._core import integers, normal, uniform

__all__ = ["integers", "normal", "uniform"]
