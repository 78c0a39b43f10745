# @package _global_
# After Pointcept's sparse U-Net for S3DIS. It needs a GPU, and has not been run at full scale.
defaults:
  - s3dis
  - override /model: res16unet34c

data:
  mix:
    mix3d: true  # so the batch of 6 is Pointcept's 12 rooms, mixed in pairs
optim:
  nesterov: true
  dampening: 0.0
trainer:
  max_steps: 51000  # its 3,000 epochs
