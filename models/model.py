from tbps.models.model import Model

__all__ = ["Model"]
