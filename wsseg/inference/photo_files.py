"""Until its last user has moved to `image_files`."""

from wsseg.inference.image_files import list_images as list_photos  # noqa: F401
