"""The pipeline's stages, each a function that can be run again."""
