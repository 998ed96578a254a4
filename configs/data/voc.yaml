# PASCAL VOC's layout.
name: voc
