"""Settings and a site to a plan, its commands and its variables. Nothing here acts."""

from .commands import *
from .plan import *
from .request import *
