"""What companions need of the OS. One module per system has the same names, and is chosen here.

`_posix` says what each one does. It serves macOS, and Linux where that has nothing better.
"""

import sys

if sys.platform == "win32":
    from . import _windows as _family
    from . import _windows as _system
    from ._job import Process as Process
    from ._job import connect as connect
    from ._job import start as start
    from ._pipe import Link as Link
else:
    from . import _posix as _family
    from ._group import Process as Process
    from ._group import connect as connect
    from ._group import start as start
    from ._socket import Link as Link

    if sys.platform == "linux" or sys.platform == "android":
        from . import _linux as _system
    else:
        from . import _posix as _system

CAN_FIND_MAPS = _system.CAN_FIND_MAPS
IS_LIKE_A_THREAD = _system.IS_LIKE_A_THREAD

die_with = _system.die_with
open_mapped_file = _system.open_mapped_file
shared_address_test = _system.shared_address_test

Folder = _family.Folder
describe_exit = _family.describe_exit
identify_file = _family.identify_file
identify_folder = _family.identify_folder
leave_signals_to_the_parent = _family.leave_signals_to_the_parent
open_file = _family.open_file
start_tracker = _family.start_tracker

if sys.platform == "win32":  # Shared memory has a name there, and is a file elsewhere.
    create_memory = _system.create_memory
    open_memory = _system.open_memory
else:
    anonymous_file = _system.anonymous_file
