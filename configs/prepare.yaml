defaults:
  - commands
  - _self_
  - data: simulated_rooms

splits: null  # or a list, such as [val]; null takes those that are there
