"""The gateway, the client and the `msa` command."""
