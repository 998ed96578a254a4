name: resnet_tiny
