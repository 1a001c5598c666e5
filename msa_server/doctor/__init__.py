"""`msa doctor`: whether this machine will serve. `checkup.examine` runs the checks, which have a file each."""
