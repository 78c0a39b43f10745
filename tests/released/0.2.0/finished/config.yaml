output_dir: finished
seed: 0
plugins:
- released_rooms
engine:
  backend: auto
  device: cpu
  threads: 1
resume: auto
predictions: false
finetune:
  checkpoint: null
  freeze: []
  refit_features: false
data:
  card: simulated_rooms
  classes: null
  unit: null
  voxel_size: 0.4
  voxel_height: null
  average_points: false
  features:
  - constant
  - color
  - height
  targets: []
  train_split: train
  val_split: val
  window_frames: null
  window_spacing: 1
  crop_voxels: null
  crop_at_objects: 0.0
  batch_size: 2
  max_voxels: null
  workers: 0
  cache_dir: cache
  mix:
    mix3d: false
    laser_mix: false
    polar_mix: false
  augment:
    motion: false
    thin: false
    drop_returns: false
    intensity: false
    hedges: false
    terrain: false
    landforms: false
    outliers: false
    sector: false
    elastic: false
    clip: false
    rotate: false
    scale: false
    flip: false
    drop_voxels: false
    auto_contrast: false
    color_shift: false
    color_jitter: false
    shift_voxels: false
  name: released_rooms
model:
  name: unet
  channels:
  - 4
  - 4
  depths:
  - 1
  - 0
  block: basic
  block_kernel: cube
  stem_channels: 4
  stem_kernel_size: 3
  stem_depth: 0
  head_channels: null
  dimension: 3
  stride_time: false
  momentum: 0.1
  init: uniform
optim:
  name: adamw
  lr: 0.03
  weight_decay: 0.01
  param_groups: null
  schedule:
    name: one_cycle
    warmup: 0.1
loss:
  name: cross_entropy
  class_weights: null
  label_smoothing: 0.0
tta:
  rotations: 1
  flip: false
  scales:
  - 1.0
trainer:
  max_steps: 6
  precision: float32
  accumulate: 1
  recompute: false
  ema_decay: 0.5
  devices: null
  sync_batchnorm: true
  log_every: 1
  checkpoint_every: 200
  validate_every: 3
  overfit: false
  profile: false
  gradient_clip: null
  find_unused_parameters: false
  validation_precision: float32
  validation_memory_gb: 2.0
  monitor: val_miou
  early_stopping: null
  callbacks: null
logger:
  csv: {}
metrics: null
usage:
  context: null
  margin_voxels: null
  precision: null
