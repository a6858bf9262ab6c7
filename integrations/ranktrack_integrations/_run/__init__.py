"""`ranktrack run`: tracks a program that was not written for it. Importing this patches nothing."""
