# @package _global_
# voc_dinov2's method on COCO 2017. Its tokens do not fit on a GPU, so it trains in blocks.
defaults:
  - override /data: coco
  - override /model: dinov2_base
  - override /method: dinov2

data: {crop_size: 448, batch_size: 64}
trainer: {max_steps: 12000}
inference: {flip: true}
