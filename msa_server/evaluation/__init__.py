"""What `msa eval` measures, through the public API alone.

`trial.py` puts the questions to the server and to each baseline. That gives a score for each metric and question,
which `report.py` turns into means, intervals and paired differences.
"""
