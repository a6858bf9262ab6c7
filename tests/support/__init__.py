"""What the tests and the benchmarks share.

- To run code: `world` (simulated ranks), `ranks` (a function in real processes), `jobs` (commands) with
  `forking`, and `slurm` and `nodes` for launchers. `isolation` keeps them all on this machine.
  `gpu` gives them stand-in GPUs, with NCCL and NVML.
- To receive a run: `collector` and `ledger` are small backends. The real SDKs send to `servers` and
  `standin`, and `readback` reads what they stored.
- To cause faults: `connections` and `threads`.
"""
