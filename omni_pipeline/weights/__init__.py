"""Model files: reading them, downloading them, and the cache of files derived from them."""
