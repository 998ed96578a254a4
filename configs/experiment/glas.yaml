# @package _global_
# GlaS under OEEM's protocol, from tags alone: the defaults and a student. docs/suite.md prepares the set.
defaults:
  - override /data: folder

data: {crop_size: 224, tile: 112, background: false}
method: {teach_start: 0.6}
