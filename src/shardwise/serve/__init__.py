"""The HTTP server, which answers OpenAI's and Anthropic's protocols from one engine."""
