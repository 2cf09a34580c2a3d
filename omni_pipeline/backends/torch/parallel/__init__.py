"""`tensor_parallel`: one LLM over several processes, each on its own card or NUMA node."""
