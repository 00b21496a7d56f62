"""The records that pass between the parts, under one name. Nothing here decides or acts."""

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
