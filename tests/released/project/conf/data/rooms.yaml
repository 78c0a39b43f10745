defaults:
  - common
  - _self_

name: released_rooms
card: simulated_rooms
voxel_size: 0.4
features: [constant, color, height]
workers: 0
cache_dir: cache
# A run's weights then do not depend on NumPy's random streams.
augment:
  rotate: false
  scale: false
  flip: false
  auto_contrast: false
  color_shift: false
  color_jitter: false
  shift_voxels: false
