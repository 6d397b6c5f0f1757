"""`python -m autonvtx`."""

import sys

from autonvtx.commands.main import main

sys.exit(main())
