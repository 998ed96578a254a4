# @package _global_
# ResNet-50 taught by another run: add teacher=<checkpoint>. docs/results.md has its scores on voc-s.
defaults:
  - override /data: voc
  - override /model: resnet50
  - override /method: taught

teacher: ???
data: {crop_size: 320, batch_size: 32}
trainer: {max_steps: 1200}
inference: {scales: [0.75, 1.0, 1.25], flip: true}
