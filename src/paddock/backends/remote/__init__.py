"""Models behind OpenAI's API: the client, and the `openai` backend."""
