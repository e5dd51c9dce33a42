"""Model files: Paddock's own YAML, Aviary's and RayLLM's, and Ray Serve's `llm_configs`."""
