defaults:
  - run
  - _self_

input: null  # a scan, a folder of scans or a list of either, taken as one cloud
simulate: sweep  # or room: the cloud if there is no input
voxel_size: 0.05  # in the cloud's unit
cases: [map, layers, network]  # also layer_training, kept_maps, and on a simulated 4D window hybrid, tesseract and crf
channels: [32, 96, 256]  # the widths of the single layers
network: minkunet34c  # a published network, or null
precision: float32  # or float16 or bfloat16, for every engine alike
peers: [spconv, spconv-triton, ocnn, torchsparse, minkowski-engine]  # if installed; mink.compat is one too
variants: []  # mink once more with each of these changes: one_thread, avx2, bfloat16, recompute
repeats: 5  # timed rounds after a warm-up
scaling: null  # N compares the cloud with N copies of it, in time and memory, in place of the peers
