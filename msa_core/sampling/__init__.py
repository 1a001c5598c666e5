"""From logits to tokens: a request's settings, penalties, the sampler and log-probabilities."""
