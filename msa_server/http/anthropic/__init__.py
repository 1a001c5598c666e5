"""Anthropic's Messages API: `body` reads a request as a chat, and `routes` writes its pieces."""
