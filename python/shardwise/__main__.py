import sys

from shardwise._cli import main

sys.exit(main())
