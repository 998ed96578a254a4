from wsseg.data.images import read_quietly  # noqa: F401
