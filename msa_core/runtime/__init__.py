"""Plumbing of a process: its device, its worker thread and its tasks."""
