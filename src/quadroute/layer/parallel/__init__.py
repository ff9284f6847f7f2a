"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back.

A row is one token on its way to one of its experts. An expert's home is the rank that owns its weights.
A slot is a rank's place for one expert: first those at home there, then its copies of others.
"""

from quadroute.layer.parallel.split import split_experts

__all__ = ["split_experts"]
