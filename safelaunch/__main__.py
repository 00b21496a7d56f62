"""The entry point for `python -m safelaunch`, and the file that srun runs on each node."""

import os
import sys

if __name__ == "__main__":
    # Python has put the user's folder, or this one, first on sys.path. It is removed, because a
    # file such as `random.py` there would shadow the standard library.
    package_folder = os.path.dirname(os.path.abspath(__file__))
    if os.path.realpath(sys.path[0]) in (os.path.realpath("."), os.path.realpath(package_folder)):
        del sys.path[0]
    sys.path.append(os.path.dirname(package_folder))

    from safelaunch.main import main

    sys.exit(main())
