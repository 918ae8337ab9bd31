"""What companions need of the OS. One module per system has the same names, and is chosen here."""

import sys

if sys.platform == "linux":
    from . import _linux as _system
else:
    from . import _portable as _system

anonymous_file = _system.anonymous_file
die_with = _system.die_with
open_mapped_file = _system.open_mapped_file
