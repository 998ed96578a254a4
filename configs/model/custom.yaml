# A module of your own: model.backbone._target_=my_package.MyNet
name: custom
