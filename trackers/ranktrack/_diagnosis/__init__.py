"""Pure rules from evidence to findings: no I/O, and no clock of their own."""
