"""From the ranks' `Values` to whole points. No I/O and no clock; only the coordinator's thread calls it.

Values -> cells -> open in a Table, or among the LoosePoints -> Grid -> Block, for the journal
                                    ^------- a late value ------ Archive
"""
