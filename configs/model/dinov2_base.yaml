name: dinov2_base
