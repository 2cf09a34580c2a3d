"""`/v1/stream/*`, for the judge and the Demo's Comni branch. Media come as paths, and speech goes to files."""
