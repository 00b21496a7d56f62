"""The records that pass between the parts, under one name. Nothing here decides or acts."""

from .evidence import *
from .frames import *
from .gpus import *
from .inspection import *
from .observations import *
from .pace import *
from .states import *
from .verdict import *
from .waits import *
