# @package _global_
# voc_dinov2 on the 10,582 photos of VOC 2012 with SBD, for as many epochs.
defaults:
  - override /data: voc
  - override /model: dinov2_base
  - override /method: dinov2

data: {train_list: train_aug, crop_size: 448, batch_size: 32}
trainer: {max_steps: 3300}
inference: {flip: true}
