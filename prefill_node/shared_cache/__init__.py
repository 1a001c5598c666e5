"""The second tier of the prefix cache, which prefill nodes share through Valkey, Redis or a folder."""
