# @package _global_
# The bundled model's recipe, for two cores. docs/airborne.md describes the files that data.root must hold.
defaults:
  - override /data: sources
  - override /model: small
  - override /loss: partial

data:
  root: ???
  card: airborne
  unit: metre
  voxel_size: 0.75
  voxel_height: 0.375
  average_points: true
  features: [constant, echoes, voxel_offset, above_terrain, prominence, local_shape, wide_shape, estimated_normal,
             point_count]
  crop_voxels: 176
  batch_size: 3
  sources:
    french_towns:
      files: [aerial/train, aerial/val, surveys/train/france/bat.laz, surveys/train/france/crop_1.laz,
              surveys/train/france/forest_2_67.laz]
      val_files: [surveys/train/france/coclico_ref_0563_6450.laz]
      classes: {other: 1, ground: 2, vegetation: [3, 4, 5], building: 6}
      weight: 20
    french_country:
      files: [surveys/train/france/forest_2_42.laz, surveys/train/france/forest_2_bas_lig.laz,
              surveys/train/france/forest_M30_FontBlanche.laz, "surveys/train/france/crop_[23].laz",
              surveys/train/france/corse.laz, surveys/train/france/field_0949_6716.laz, surveys/train/france/pont.laz]
      val_files: [surveys/train/france/forest_1_42.laz]
      # Grass and crops flip between 2 and 3. Geometry cannot tell water (9) from level ground. 66 is no measurement.
      classes: &lidar_hd {other: [1, 9, 17], ground: [2, 3, 9], vegetation: [3, 4, 5], building: 6}
      exclude: [66]
      weight: 8
    french_fields:
      files: [surveys/train/france/fields_0484_6633.laz]
      classes: *lidar_hd
      weight: 1
    french_sparse:
      files: [surveys/train/france_sparse]
      val_files: [surveys/train/france_sparse/*_6802_*.laz]
      classes: *lidar_hd
      exclude: [66]
      weight: 16
    french_hamlet:
      files: [aerial/other]
      classes: {other: 1, ground: 2, vegetation: 1, building: 6}
      weight: 3
    dutch_towns:
      files: [surveys/train/netherlands/ahn*.laz, surveys/train/netherlands/startinpy_delft.laz]
      val_files: [surveys/train/netherlands/ahn_23*.laz]
      classes: &ahn {other: [1, 9, 26], ground: [2, 9], vegetation: 1, building: [6, 26]}
      weight: 20
    dutch_country:
      files: [surveys/train/netherlands/C_41CZ2_3.laz, surveys/train/netherlands/afsluitdijk_AHN3.laz]
      classes: *ahn
      weight: 2
    simulated:
      dataset: {name: simulated_surveys, train_scenes: 600, val_scenes: 0}
      weight: 40
  augment:
    thin: {probability: 0.6, most_points: 24000}
    drop_returns: true
    hedges: true
    landforms: true
    terrain: true
    outliers: {label: other}
    scale: {spread: 0.2}
model:
  channels: [32, 48, 48, 64, 64, 64, 48, 48, 32, 16]
  depths: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
loss:
  lovasz_weight: 0.2
usage:
  context: true
  margin_voxels: 80
  precision: auto
optim:
  lr: 0.008
  weight_decay: 0.05
trainer:
  max_steps: 12000
  checkpoint_every: 1000
  ema_decay: 0.998
  log_every: 50
