"""NAFS's import path for the six builders."""

from tbps.config import data_config, dir_config, get_image_unique, log_config, lr_scheduler, network_config

__all__ = ["data_config", "dir_config", "get_image_unique", "log_config", "lr_scheduler", "network_config"]
