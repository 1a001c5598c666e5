"""Puts the roles together: in one process, as local processes, or one role alone."""
