"""The gateway's part in giving an ordinary checkpoint a router: the text to fit it on, and the public calls."""
