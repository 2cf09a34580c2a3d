"""Sound, pictures and video as people save them."""
