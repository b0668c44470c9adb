"""A command's own farm."""

from farm import Farm
from farm.config import FarmConfig

_KEPT = ("models", "gpus", "procs", "lanes", "graphs", "max_pinned_mb", "log_level", "log_json")


def private_farm(config: FarmConfig) -> Farm:
    """It runs models as the config says, but takes none of its addresses and ports: a running farm may hold those."""
    return Farm(**{key: getattr(config, key) for key in _KEPT})
