defaults:
  - commands
  - engine: default
  - tta: model
  - _self_

checkpoint: ???  # airborne, which is bundled, or a run's model.safetensors
input: ???  # a scan, a folder of scans, or a glob such as 'tiles/*.laz'
output: ???  # a file, or a folder
field: null  # a new field for the class; null replaces a LAS file's classification, and adds predicted_label to PLY
confidence: false  # true adds the class's probability as `confidence`; or give another name
height: false  # true adds the height above the predicted ground as `height_above_ground`; or give another name
unit: null  # of files with no coordinate system: metre, foot or us_survey_foot, or [horizontal,vertical]
keep: null  # codes that stay as they are, such as [7,9,17,18]
exclude: null  # codes that stay as they are and that the network does not see, as withheld points always do
noise: false  # true marks isolated low and high points as 7 and 18
codes: null  # other codes for some classes, as {building: 6}; a list, as in {vegetation: [3,4,5]}, splits by height
heights: null  # the heights between those codes, in metres; null is the model's own, or [0.5,2]
min_confidence: 0.0  # a point whose class is less probable gets uncertain_code
uncertain_code: 1
context: null  # true lets adjacent LAS files see each other's borders, on one grid; null is the model's choice
shard: null  # K/N labels the K-th of N shares of the files, such as 1/4
report: true  # leave report.html and report.json in an output folder
columns: null  # the column names of a text or .bin file, as in [x,y,z,_,intensity]
overwrite: false  # label a scan again whose output exists
memory_gb: 2.0  # the budget for points and activations; a scene that needs more is cut into tiles
margin_voxels: null  # the halo that each tile sees around itself; full is the receptive field, null the model's own
precision: null  # the model's own, or float32, tf32, bfloat16, float16, int8, or auto: the fastest that keeps the labels
