defaults:
  - run
  - tta: model
  - _self_

checkpoint: ???  # a model file, a checkpoint or a run folder, or a list of them: the folds of a cross-validation
split: null  # null is val, or test where a dataset has no val
predictions: false  # write them for scenes with labels too; those with none always get them
metrics: null  # metrics of plugins, as [name] or {name: {argument: value}}
precision: float32  # or tf32, bfloat16, float16, int8 or auto, as for mink predict
memory_gb: 2.0  # a scene that needs more is scored in tiles, as `mink predict` labels it; null never tiles
margin_voxels: null  # the halo around each tile, as in `mink predict`; full gives the whole scene's logits
unit: null  # of the files that declare none, as in `mink predict`
average:  # temporal averaging of a 3D network's logits
  frames: null  # null is no averaging
  spacing: 1  # frames from one averaged frame to the next
data:  # null keeps what the model was trained on
  name: null
  root: null
  label_field: null
  cache_dir: null
  targets: []  # the per-point arrays that a plugin's metric reads, such as [instance]
