# @package _global_
# ResNet-50 from tags alone. docs/results.md has its scores on voc-s.
defaults:
  - override /data: voc
  - override /model: resnet50
  - override /method: resnet

data: {crop_size: 320, batch_size: 32}
trainer: {max_steps: 1500}
inference: {scales: [0.75, 1.0, 1.25], flip: true}
