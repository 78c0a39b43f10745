defaults:
  - run
  - tta: none
  - _self_

checkpoint: ???  # a run's model.safetensors, or a list of them: the folds of a cross-validation
split: null  # null is val, or test where a dataset has no val
predictions: false  # write them for scenes with labels too; those with none always get them
average:  # temporal averaging of a 3D network's logits
  frames: null  # null is no averaging
  spacing: 1  # from one of them to the next, in frames
data:  # null keeps what the model was trained on
  name: null
  root: null
  label_field: null
  cache_dir: null
