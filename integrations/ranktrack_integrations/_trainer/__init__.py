"""The reference trainer: a small DDP loop, and the hooks that track it.

loop         `fit`, and the `State`, `Batch` and `Hook` that it shares with the hooks
hooks        the hooks for params, metrics, diagnosis and progress, and `default_hooks`
checkpoints  the hooks that save the best model and resume
watch        the hook that logs weights and gradients
launch       `process_group`, which joins the ranks of torchrun, mpirun or srun
mnist_data   the data of the MNIST command
mnist_hooks  that command's own hook, for the model's mistakes
mnist_faults the faults that it can give its job
"""
