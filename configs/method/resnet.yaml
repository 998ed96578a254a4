# Every key of the method, with the values for a pretrained ResNet. Phases start at fractions of the run.
tag_loss: bce  # bce or margin
background_weight: 1.0  # of the loss that calls part of every photo background
background_share: 0.2  # that part: the pixels that look least like the photo's tags
background_border_bias: 0.0  # logits by which that choice prefers the photo's border to its centre
seeds: cam  # cam, ensemble (frozen transformers), cpg (input gradients, for ResNets), or {_target_: ...}
refiners: null  # a list of {_target_: ...}, in place of the random walk and colour refinement
extra_losses: null  # {name: {_target_: ...}}, added to the loss and logged by name
cpg_classes: 2  # classes of each photo that get a cpg seed
spread_steps: 10  # times that cam seeds and switched maps are averaged over places that look alike

mask_start: 0.3  # until here, only the tags are learnt
switch_start: 0.55  # from here, a frozen copy of the mask head replaces the seeds; null: never
switch_rounds: 2  # copies taken, evenly spaced
switch_tau: 0.7  # a class switches only if its tag probability reaches this
switch_min_loss: null  # and only if its loss against the seeds is at most this; null: no bound
refine_iterations: 2  # steps that move the maps' edges onto colour edges
high: 0.6  # a map above this is the class
low: 0.4  # a map below this is background; between the two, the pixel is ignored
kl_weight: 0.3
cross_entropy_weight: 1.5
dice_weight: 0.0
label_weight: 1.0  # of the loss on data.train_masks, train_boxes and train_points

teach_start: 0.72  # from here, a frozen copy labels whole photos for the run; null: never
teach_rounds: 1  # copies taken, evenly spaced
teach_scales: [1.0]  # sizes at which that copy, or teacher=, sees each photo
teach_refine_iterations: 10

freeze_backbone: false  # until the run teaches itself
photo_scale: 1.4  # a photo's long side, as a multiple of data.crop_size
zoom: [0.55, 1.15]  # random magnification of crops
flip: true  # mirror photos at random; false where left and right differ
mirror_below: 0  # frozen tokens are mirrored too, at twice the memory, in a set of fewer images than this
colour_jitter: 0.3
feature_dropout: 0.0  # the share of an image's feature channels that a step hides from the mask head

tag_lr: 2.0e-3
mask_lr: 2.0e-3
backbone_lr: 2.0e-4
weight_decay: 0.05
tag_weight_decay: 0.05
