name: scratch
