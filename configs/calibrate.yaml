defaults:
  - commands
  - engine: default
  - _self_

checkpoint: ???  # a run's model.safetensors, or airborne
input: ???  # scans like those to be labelled, which need no classes: a file, a folder or a glob
output: ???  # the .safetensors file to write
overwrite: false  # replace that file if it exists
unit: null  # of files with no coordinate system: metre, foot or us_survey_foot, or [horizontal,vertical]
columns: null  # the column names of a text or .bin file, as in [x,y,z,_,intensity]
memory_gb: 2.0  # the budget for points and activations; a scene that needs more is cut into tiles
