# The groups that an experiment or a config of your own may override. `wsseg-train --help` lists the keys.
defaults:
  - _self_
  - data: null
  - model: null
  - method: null
  - trainer: default
  - logger: null
  - experiment: null
