from tbps.settings import Flags  # noqa: F401  MOVED
from tbps.utils.directory import Plain  # noqa: F401  MOVED
