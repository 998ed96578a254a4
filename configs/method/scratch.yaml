# For a small ResNet with no pretrained weights.
defaults: [resnet, _self_]
background_weight: 0.0
spread_steps: 0
mask_start: 0.25
switch_start: 0.5
kl_weight: 1.0
cross_entropy_weight: 0.5
teach_start: null
photo_scale: 1.0
zoom: [0.85, 1.15]
colour_jitter: 0.1
tag_lr: 3.0e-3
mask_lr: 3.0e-3
backbone_lr: 3.0e-3
