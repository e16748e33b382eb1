"""Names for the two kinds of dict whose keys are not known beforehand."""

from typing import Any

Flags = dict[str, Any]  # settings by their names, as they were typed or stored; only `Settings` has checked them
Plain = dict[str, Any]  # plain data, as a JSON file or a checkpoint holds it
