"""Decides, from the settings and the site, what to start and with which arguments and variables.

Nothing here starts a process; `starters/` does that.
"""

from .commands import *
from .plan import *
from .request import *
