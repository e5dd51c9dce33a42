"""The vllm backend: a supervised `vllm serve`, spoken to in token ids."""
