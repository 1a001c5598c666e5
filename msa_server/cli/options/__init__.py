"""Flags, in the groups that commands share."""
