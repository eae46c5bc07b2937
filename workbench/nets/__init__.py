"""Networks, and what it takes to feed and train them."""

from workbench.nets.encoders import Encoder
from workbench.nets.mlp import MLP
from workbench.nets.recurrent import RecurrentEncoder

__all__ = ["MLP", "Encoder", "RecurrentEncoder"]
