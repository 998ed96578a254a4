benchmarks: null  # one name, or several as in [kl,margin]; null runs all
device: auto      # auto, cuda or cpu; the CPU times the references
compile: true     # also time the plain code under torch.compile
warm: false       # only fill torch.compile's cache, with the benchmarks side by side
small: false      # tiny sizes, to check that the benchmarks run
repeats: 7        # each figure is the median of this many timings
photos: null      # a VOC folder for the benchmarks that read JPEGs; null generates photos
ckpt: null        # a trained run for predict and defaults; with null, the first takes random weights and the second trains
out: null         # the folder for benchmark.json; null is outputs/benchmark/<time>
overwrite: false  # allow an out= that holds a benchmark.json

# For benchmarks=defaults.
against: null     # another checkout of wsseg, to time beside this one
sets: []          # folders with a tags.csv that has the columns image and tags; none: a small and a large generated one
features: []      # any of train, again, suggest, evaluate, export, predict, tiled, python and keys; none: all
train_keys: []    # more keys for training, as in ['data.background=false']
