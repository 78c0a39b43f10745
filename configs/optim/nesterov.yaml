# Pointcept's for its sparse U-Net on ScanNet.
name: sgd
lr: 0.05
momentum: 0.9
nesterov: true
weight_decay: 1.0e-4
schedule:
  name: one_cycle
  warmup: 0.05
  end: 1.0e-5
