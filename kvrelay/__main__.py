"""`python -m kvrelay`."""

import sys
from pathlib import Path

# Python has put the working directory first, where a user's api.py would shadow ours.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parent.parent:
    del sys.path[0]

from kvrelay.cli import main

main()
