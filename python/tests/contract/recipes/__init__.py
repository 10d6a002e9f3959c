"""vLLM's official recipes, each built by vLLM's own model code as it would be on a GPU."""
