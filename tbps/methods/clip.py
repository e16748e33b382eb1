"""The backbone's two towers and nothing else, trained with any of the shared losses."""

from tbps.models.dual_encoder import DualEncoder
from tbps.settings import register_method

register_method("clip")(DualEncoder)
