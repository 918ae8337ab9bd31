"""How memory maps cross on this system. Both ways have the same names."""

import sys

if sys.platform == "win32":
    from . import maps_by_name as _way
else:
    from . import maps_by_descriptor as _way

new_memory = _way.new_memory
receive = _way.receive
send = _way.send
