benchmarks: null  # one name, or several as in [kl,margin]; null runs all
device: auto      # auto, cuda or cpu; the CPU times the references
compile: true     # also time the plain code under torch.compile
warm: false       # only fill torch.compile's cache, with the benchmarks side by side
small: false      # tiny sizes, to check that the benchmarks run
repeats: 7        # each figure is the median of this many timings
photos: null      # a VOC folder for the benchmarks that read JPEGs; null generates photos
ckpt: null        # a trained run for the predict benchmark; null times two networks with random weights
out: null         # the folder for benchmark.json; null is outputs/benchmark/<time>
overwrite: false  # allow an out= that holds a benchmark.json
