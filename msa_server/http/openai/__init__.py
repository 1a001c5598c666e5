"""The OpenAI API: `bodies` reads its requests, `pieces` and `replies` write its responses, and `routes` joins them."""
