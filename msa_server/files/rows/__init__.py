"""Readers of files that hold many records: tables, workbooks and JSON."""
