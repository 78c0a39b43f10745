# One row of Table 6. `mink reproduce table=6` runs this, and passes overrides on to it.
defaults:
  - run
  - _self_
  - model: minknet20
  - crf: trilateral
  - logger: csv

data:
  name: semantickitti  # or another dataset of sequences, such as synthia
  root: ???
timing:
  frames: 3  # the video's length
  split: train  # the video starts its first sequence that is long enough
  voxel_sizes: [0.6, 0.45, 0.3]
  extent: 50.0  # the side of the cube about the sensor that is kept of each frame
  warmups: 1
  repeats: 3
