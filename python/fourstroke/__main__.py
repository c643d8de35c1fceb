import sys

from fourstroke._cli import main

sys.exit(main())
