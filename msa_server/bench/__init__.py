"""The load tester behind `msa bench`.

`workload` says what is sent and when, `backends` send it and time what comes back, `runner` keeps
to the plan, `summary` turns the outcomes into figures, and `report` draws them.
"""
