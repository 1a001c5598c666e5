"""The Responses API: `body` reads a request as a chat, `output` writes its events, and `routes` keeps it."""
