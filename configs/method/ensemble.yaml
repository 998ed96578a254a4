# For a frozen transformer, on any kind of image: seeds are fitted first, and the heads learn from the start.
defaults: [dinov2, _self_]
seeds: ensemble
mask_start: 0.0
switch_rounds: 1
high: 0.58
low: 0.42
kl_weight: 0.1
cross_entropy_weight: 1.0
dice_weight: 1.0
label_weight: 0.0  # the labels correct the seeds; the head would only learn their few images by heart
mirror_below: 2000
feature_dropout: 0.5
mask_lr: 6.0e-3
background_share: 0.3
tag_weight_decay: 3.0
