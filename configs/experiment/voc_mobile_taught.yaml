# @package _global_
# MobileNetV3 taught by another run, for export: add teacher=<checkpoint>. See docs/export.md.
defaults:
  - override /data: voc
  - override /model: timm
  - override /method: taught

teacher: ???
model: {name: timm/mobilenetv3_large_100.ra_in1k, head_channels: 128}
method: {backbone_lr: 5.0e-4}
data: {crop_size: 320, batch_size: 32}
trainer: {max_steps: 1200}
inference: {refine: false}  # on a CPU, it would take longer than the network
