"""The transformers backend. Importing any module here imports PyTorch."""
