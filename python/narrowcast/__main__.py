import sys

from narrowcast._cli import main

sys.exit(main())
