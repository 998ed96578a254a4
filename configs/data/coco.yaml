# COCO's instance annotations.
name: coco
