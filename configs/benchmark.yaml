defaults:
  - run
  - _self_

input: null  # a scan, a folder of scans or a list of either, taken as one cloud
simulate: sweep  # or room: the cloud if there is no input
voxel_size: 0.05  # in the cloud's unit
cases: [map, layers, network]  # also layer_training, kept_maps, loader, and on a simulated 4D window hybrid, tesseract and crf
channels: [32, 96, 256]  # of the single 3x3x3 submanifold layers
network: minkunet34c  # the network of the network cases, or null to leave them out
recipes: [scannet, s3dis, semantickitti]  # the experiments whose data loader the loader case times; each also with _modern
precision: float32  # or float16 or bfloat16, for every engine alike
peers: [spconv, spconv-triton, ocnn, torchsparse, minkowski-engine]  # each if it is installed. Also the drop-ins: mink.compat, mink.compat.spconv
variants: []  # time mink again with each of these changes: one_thread, avx2, bfloat16, int8, recompute
repeats: 5  # timed rounds after a warm-up
scaling: null  # N compares mink's time and memory on the cloud and on N copies of it, in place of the peers
