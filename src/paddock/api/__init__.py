"""The HTTP front: guards, routes and wire formats. It holds no tokenizer."""
