from PIL.Image import open as open_image  # noqa: F401
