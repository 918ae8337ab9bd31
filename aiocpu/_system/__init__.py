"""What the OS lets us set. One module per system has the same names, and is chosen here."""

import sys

if sys.platform == "linux":
    from ._linux import claim_name, die_with, get_mask, lower_priority, open_bell, set_mask
else:
    from ._portable import claim_name, die_with, get_mask, lower_priority, open_bell, set_mask

__all__ = ["claim_name", "die_with", "get_mask", "lower_priority", "open_bell", "set_mask"]
