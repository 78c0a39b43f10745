# null keeps what the model file has, which is the `tta` of its training run.
rotations: null
flip: null
scales: null
