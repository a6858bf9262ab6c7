"""Takes the script's W&B calls. It is imported only after the script has imported `wandb`."""
