"""Readers and writers on a cluster of real processes, on loopback, while one fault after another strikes it.

It fails unless every answer is the reference's, the writers' history holds, nothing hangs, every pool returns to its
baseline, and the processes that were never restarted haven't grown.
"""
