"""Readers that turn a file into text as a person would read it, with Markdown for its headings and tables."""
