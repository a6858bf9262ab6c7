"""`ranktrack run`: tracks a program that was not written for it. Nothing here acts until `launch` is called."""
