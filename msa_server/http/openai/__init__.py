"""The OpenAI API.

`bodies` and `chat_body` read requests, `chats` runs them into `pieces`, and `replies` writes those. `responses` and
Anthropic's API are other spellings of the same chat. `files` and `stores` are OpenAI's file search, on banks.
"""
