max_steps: 1000  # the run's length
precision: float32  # or bfloat16 or float16, as autocast while training
accumulate: 1  # batches whose gradients make one step
recompute: false  # run residual blocks again in the backward pass, for less memory and the same result
ema_decay: null  # such as 0.999: save and score a moving average of the weights
devices: null  # processes on this machine, with a GPU each if there are GPUs; null is one, or torchrun's or srun's
sync_batchnorm: true  # take batch norm's statistics over all processes
log_every: 10  # steps between rows of metrics.csv
checkpoint_every: 200
validate_every: null  # the last weights are always scored
overfit: false  # repeat the first batch
profile: false  # record the last five steps with torch's profiler
