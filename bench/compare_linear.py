"""The same as `narrowcast bench linear`."""

import sys

from narrowcast._cli import main

sys.exit(main(["bench", "linear", *sys.argv[1:]]))
