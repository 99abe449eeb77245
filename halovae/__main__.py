import sys

from halovae.cli import main

sys.exit(main())
