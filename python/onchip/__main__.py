"""`python -m onchip` is the `onchip` command."""

import sys

from onchip.cli import main

sys.exit(main())
