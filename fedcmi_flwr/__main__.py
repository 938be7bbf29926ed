import sys

from fedcmi_flwr.cli import main

sys.exit(main())
