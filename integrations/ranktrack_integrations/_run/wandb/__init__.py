"""The tap that takes a script's W&B calls. It is imported only after the script has imported `wandb`.

The script gets the SDK's own `Run`, `Config` and `Summary`, so its calls return, raise and pickle as under
`python`. The SDK hands all that those objects are told to a helper process, wandb-core, and this package
takes that process's place. Imports and calls run down this list:

    tap                      puts the hooks into the SDK
    service                  receives what the SDK publishes
    starting                 turns `wandb.init` into a run's labels, and finds the run that it continues
    attaching                decides whether the process is that run's training, or attaches to it
    streams                  finds the process that has the run
    stream                   logs one run into a tracker
    values, files            turn logged objects into plain data; copy saved files
    artifacts                stores artifacts, and finds them again
    history, summary         W&B's rules for steps, rows and the summary, without any I/O
    sdk                      names every private part of W&B that the others use

Three calls show the way:

    wandb.init    Interface.deliver_run -> starting.start -> RunStream.start -> tracking.start_run
    wandb.log     Interface.publish_partial_history -> streams.tell -> RunStream.log, which asks
                  WandbHistory.add for the rows that are complete, and logs them into the tracker
    wandb.finish  Interface._deliver -> streams.finish -> RunStream.finish -> tracking.end_run
"""
