"""Finds the ranks that make the step longer.

- `rule` decides when to look closely, and keeps the findings.
- `peers` finds the ranks that can be compared, and measures which of them waits less than the rest.
- `causes` says why, and whether that is shown to cost time.
- `balance` explains the waiting that is no rank's fault.
"""
