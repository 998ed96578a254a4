# Any model of timm: model=timm/convnext_tiny
name: ???
