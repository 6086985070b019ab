"""The same as `narrowcast bench quantize`."""

import sys

from narrowcast._cli import main

sys.exit(main(["bench", "quantize", *sys.argv[1:]]))
