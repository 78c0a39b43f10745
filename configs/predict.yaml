defaults:
  - commands
  - engine: default
  - tta: none
  - _self_

checkpoint: ???  # a run's model.safetensors
input: ???  # a scan, or a folder of them
output: ???  # a file, or a folder
field: null  # a new field for the class; null replaces a LAS file's classification, and adds predicted_label to PLY
confidence: false  # true adds the class's probability as `confidence`; or give another name
columns: null  # names for a text file with no header, as in [x,y,z,_,intensity]
overwrite: false  # label again what is already in output
memory_gb: 2.0  # for points and network; a scene that needs more is cut into tiles
margin_voxels: null  # how far beyond itself a tile sees; full is the receptive field, and null a quarter of that
