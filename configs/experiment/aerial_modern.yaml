# @package _global_
# `aerial` with ingredients chosen on tiles held out from train/. docs/recipes.md says which matter.
defaults:
  - aerial
  - override /loss: cross_entropy_lovasz

data:
  voxel_size: 0.5
  voxel_height: 0.25
  average_points: true
  features:
    - constant
    - return_number
    - number_of_returns
    - intensity
    - voxel_offset
    - above_ground
    - local_shape
    - estimated_normal
    - point_count
  crop_voxels: 32  # most samples are two crops
  mix:
    mix3d: true
  augment:
    scale: {spread: 0.2}
optim:
  weight_decay: 0.1
trainer:
  max_steps: 2400
