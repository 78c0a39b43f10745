# @package _global_
defaults:
  - override /data: rooms
  - override /model: small

plugins: [released_rooms]
output_dir: run
resume: auto
engine:
  device: cpu
  threads: 1
model:
  channels: [4, 4]
  depths: [1, 0]
  stem_channels: 4
optim:
  lr: 0.03
trainer:
  max_steps: 6
  log_every: 1
  ema_decay: 0.5
