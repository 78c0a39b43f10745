# What the commands share that run the engine and write a folder of results.
defaults:
  - commands
  - engine: default
  - _self_

output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}${job_suffix:}  # the folder for the results
seed: 0  # of all that is random
