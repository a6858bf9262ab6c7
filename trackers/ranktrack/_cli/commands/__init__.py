"""The work of each command, in a file with its name. No command imports another.

`run` is in `ranktrack_integrations/_run/`.
"""
