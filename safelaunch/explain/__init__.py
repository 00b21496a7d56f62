"""Work out why a job has stalled or failed, which ranks are to blame, and when to say so.

Nothing here ends a job; judge/ decides that. Start reading at verdicts.py, which turns `Evidence`
(a snapshot of all ranks) into a `Verdict` (a cause, the culprits and a line of code).

- stalls.py, joining.py, collectives.py and mismatch.py find the cause of a hang.
- failures.py, timeouts.py and aborts.py find the rank that a failure began with.
- find_parting.py and branch_blame.py find where the ranks' paths through the script diverged.
- enrich.py adds source text to the evidence, and facts.py prepares the facts for the advice.
- warning_schedule.py, slowness.py and weight_warnings.py warn about jobs that keep running.
"""
