"""The OpenAI API: `bodies` reads its requests, `replies` writes its responses, and `routes` joins them."""
