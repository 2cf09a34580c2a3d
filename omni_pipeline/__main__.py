import sys

from omni_pipeline.commands import main

sys.exit(main())
