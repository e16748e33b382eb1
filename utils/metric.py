from tbps.utils.metric import *  # noqa: F403
