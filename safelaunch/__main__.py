"""`python -m safelaunch`, and the file that srun runs on each node."""

import os
import sys

if __name__ == "__main__":
    # The first entry is the user's folder or this one, and a `random.py` there must not shadow
    # the standard library.
    here = os.path.dirname(os.path.abspath(__file__))
    if os.path.realpath(sys.path[0]) in (os.path.realpath("."), os.path.realpath(here)):
        del sys.path[0]
    sys.path.append(os.path.dirname(here))

    from safelaunch.main import main

    sys.exit(main())
