"""Takes the script's W&B calls. It is imported only after the script has imported `wandb`.

The script gets the SDK's own `Run`, `Config` and `Summary`. The SDK hands all that they are told to a helper
process, wandb-core, and this package takes that process's place. Calls run one way:

    tap        puts the hooks into the SDK
    service    receives the SDK's records, and `values` turns what is logged into plain data
    starting   turns `wandb.init` into a run's labels, and finds the run that it continues
    streams    finds the process that has the run
    stream     logs one run into a tracker, by the rules in `history`, `summary` and `files`

`sdk` names every private part of W&B that they use.
"""
