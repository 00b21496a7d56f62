"""The records that pass between the parts, under one name. Nothing here decides or acts."""

from .evidence import *
from .gpus import *
from .observations import *
from .states import *
from .verdict import *
from .waits import *
