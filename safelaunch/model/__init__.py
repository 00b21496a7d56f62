"""The records and named states that pass between safelaunch's folders, importable from one place.

Nothing here reads a clock, touches the system or decides whether a job is ended. Many of the
records are sent between processes as JSON (see base/wire.py), either by field name or by position,
so the names and the order of their fields are part of that format.

Start with evidence.py, which describes a job at one moment, and verdict.py, which holds what is
concluded from that.
"""

from .calls import *
from .evidence import *
from .frames import *
from .gpus import *
from .inspection import *
from .lines import *
from .pace import *
from .parting import *
from .states import *
from .verdict import *
from .waits import *
from .weights import *
