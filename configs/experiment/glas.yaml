# @package _global_
# GlaS under OEEM's protocol, from tags alone. docs/suite.md prepares the set, and `glas-dev`, on which this was chosen.
defaults:
  - override /data: folder

data: {crop_size: 224, tile: 112, background: false, batch_size: 32}
trainer: {max_steps: 1400}
# Tissue has no upright, and its stain varies.
method: {teach_start: 0.55, zoom: [1.0, 1.5], turn_share: 0.75, colour_jitter: 0.5}
inference: {flip: true}
