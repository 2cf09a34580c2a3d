"""`python -m omni_pipeline.duplex` is `omni-pipeline duplex`."""

import sys

from omni_pipeline.commands import main

if __name__ == "__main__":
    sys.exit(main(["duplex", *sys.argv[1:]]))
