"""From a request to its events: the loops behind Ask, Search and Generate."""
