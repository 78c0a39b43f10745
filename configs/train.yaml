defaults:
  - run
  - _self_
  - data: simulated_rooms
  - model: minkunet14a  # small, or a published network such as minkunet34c or minknet42; docs/networks.md lists all
  - time: null
  - crf: null
  - optim: adamw
  - loss: cross_entropy
  - trainer: default
  - logger: csv
  - experiment: null
  - debug: null
  - hydra/requeue: null

resume: false  # true continues the run in output_dir; auto does so if there is one, and starts one if not
predictions: false  # write them for a labelled validation split too; one with no labels always gets them
finetune:
  checkpoint: null  # a model.safetensors, which gives the network, its inputs and the first weights
  freeze: []  # layers that stay as they are, such as [stem, down, encoder]
  refit_features: false  # standardise fields such as intensity over the new data, not as the model had them
