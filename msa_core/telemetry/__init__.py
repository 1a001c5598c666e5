"""What every role tells its operators: traces, logs, and metrics on a port of their own."""
